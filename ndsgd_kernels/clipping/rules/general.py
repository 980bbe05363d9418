"""Any other op: run its own backward once per sample, with the other samples' gradients zeroed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ndsgd_kernels.clipping.ownership.layout import Layout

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

    def __call__(self, sample: int) -> Sequence[Tensor | None]:
        """The sample's gradient for each input of the op."""
        masked: list[Tensor | None] = [None] * len(self._grads)
        for nr, layout in self._layouts.items():
            if (grad := self._grads[nr]) is not None:
                chosen = torch.arange(self._batch, device=grad.device) == sample
                masked[nr] = torch.where(layout.spread(chosen, list(grad.shape)), grad, 0)
        return self._backward(masked)
