"""Any other op: run its own backward once per sample, with the other samples' gradients zeroed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ndsgd_kernels.clipping.analysis.layout import Layout

Backward = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]


class Replay:
    def __init__(
        self,
        backward: Backward,
        grads: Sequence[Tensor | None],
        layouts: dict[int, Layout],
        batch: int,
    ) -> None:
        self._backward, self._grads, self._layouts, self._batch = backward, grads, layouts, batch

    def has_gradient(self) -> Tensor:
        """[B]: which samples get any, as only the labelled nodes of a graph do."""
        counts = torch.zeros(self._batch)
        for output, layout in self._layouts.items():
            if (grad := self._grads[output]) is not None:
                counts += layout.sum((grad != 0).float(), self._batch).cpu()
        return counts > 0

    def __call__(self, sample: int) -> Sequence[Tensor | None]:
        """The sample's gradient for each input of the op."""
        masked: list[Tensor | None] = [None] * len(self._grads)
        for nr, layout in self._layouts.items():
            if (grad := self._grads[nr]) is not None:
                chosen = torch.arange(self._batch, device=grad.device) == sample
                masked[nr] = torch.where(layout.spread(chosen, tuple(grad.shape)), grad, 0)
        return self._backward(masked)
