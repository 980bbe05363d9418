from typing import Any

import numpy as np
from torch import Tensor

from ndsgd_kernels.backends.cpu.knn import knn, knn_backward
from ndsgd_kernels.common.precision import accumulator

NATIVE_METRICS = True


def lid(x: Tensor, reference: Tensor | None, k: int, metric: str) -> tuple[Tensor, Tensor, Tensor]:
    estimates = x.new_empty(x.shape[:-1], dtype=accumulator(x.dtype))
    return estimates, *knn(x, reference, k, metric, estimates)


def lid_as_arrays(x: Any, reference: Any, k: int, metric: str) -> tuple[Any, ...]:
    """`lid` with its results in NumPy, which allocates in a fifth of torch's time."""
    estimates = np.empty(x.shape[:-1], "d" if x.itemsize == 8 else "f")
    return estimates, *knn(x, reference, k, metric, estimates)


def lid_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    estimates: Tensor,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
    metric: str,
) -> tuple[Tensor, Tensor]:
    return knn_backward(grad, x, reference, distances, indices, to_reference, metric, estimates)
