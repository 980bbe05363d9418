"""Gives every metric to a backend whose kernels know only Euclidean distances."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.reference import knn as formula
from ndsgd_kernels.reference.lid import hill, hill_backward


class EveryMetric:
    """Stands in for a backend's `knn` or `lid` module.

    Cosine is that backend's search of the rows at unit length. An inner product has no Euclidean
    form that keeps its digits, so the formula serves.
    """

    def __init__(self, module: ModuleType, device: torch.device) -> None:
        self._module, self._knn = module, backends.kernels("knn", device)

    def knn(
        self, x: Tensor, reference: Tensor | None, k: int, metric: str
    ) -> tuple[Tensor, Tensor]:
        if metric == "inner_product":
            return formula.knn(x, reference, k, metric)
        if metric == "euclidean":
            return self._knn.knn(x, None if reference is None else reference.to(x.dtype), k)
        y = None if reference is None else formula.directions(reference)
        chords, indices = self._knn.knn(formula.directions(x), y, k)
        # Rounding makes new ties, which go to the lower index too.
        indices, order = indices.sort()
        distances = (chords.gather(-1, order).square() / 2).to(accumulator(x.dtype))
        distances, order = distances.sort(stable=True)
        return distances, indices.gather(-1, order)

    def knn_backward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        *rest, metric = arguments
        if metric == "euclidean":
            return self._knn.knn_backward(*rest)
        if metric == "cosine":
            return formula.cosine_backward(self._knn.knn_backward, *rest)
        return formula.knn_backward(*arguments)

    def lid(self, x: Tensor, reference: Tensor | None, k: int, metric: str) -> tuple[Tensor, ...]:
        if metric == "euclidean":
            return self._module.lid(x, None if reference is None else reference.to(x.dtype), k)
        distances, indices = self.knn(x, reference, k, metric)
        return hill(distances), distances, indices

    def lid_backward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        if arguments[-1] == "euclidean":
            return self._module.lid_backward(*arguments[:-1])
        grad, x, reference, estimates, distances, *rest = arguments
        by_distance = hill_backward(grad, estimates, distances)
        return self.knn_backward(by_distance, x, reference, distances, *rest)
