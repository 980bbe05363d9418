"""A running average of a model's weights and buffers over the last epochs' steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ndsgd_kernels.common import ranks
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.common.state import Stateful

# The average spans the last fifth of the steps, and at most two epochs.
SHARE = 0.2
EPOCHS = 2
# It spans less over the first steps, when the weights improve faster than they jitter.
RAMP = 300


class WeightAverage(Stateful):
    """Follows `optimizer.step()`. Unlike torch's AveragedModel it needs no copy of the module."""

    _saved = ("steps", "span", "_values")

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model = model
        self.steps = 0
        self.span: int | None = None
        self._values: dict[str, Tensor] = {}
        self._hook = optimizer.register_step_post_hook(lambda *_: self._update())

    def end_epoch(self) -> None:
        if self.steps == 0:
            raise RuntimeError("the optimizer took no step in the first epoch")
        self.span = self.span or EPOCHS * self.steps
        # Each rank's BatchNorm statistics come from its own batches.
        for tensor, value in self._pairs():
            if not isinstance(tensor, nn.Parameter):
                value.copy_(ranks.total(value) / ranks.count())

    def restart(self) -> None:
        """Forget everything but the model's current weights."""
        self._values.clear()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Lend the averaged weights to the model."""
        pairs = self._pairs()
        own = [(tensor, tensor.detach().clone()) for tensor, _ in pairs]
        try:
            _load(pairs)
            yield
        finally:
            _load(own)

    def finish(self) -> None:
        """Leave the averaged weights in the model, and stop following the optimizer."""
        _load(self._pairs())
        self._hook.remove()

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each trained tensor with its average, which starts when the tensor is first seen."""
        tensors: dict[str, Tensor] = {
            name: p for name, p in self.model.named_parameters() if p.requires_grad
        }
        # Statistics are averaged with the weights they describe; caches and masks are not.
        for name, buffer in self.model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                tensors[name] = buffer
        self._values = {
            name: self._values[name].to(tensor.device)
            if name in self._values
            else tensor.detach().to(accumulator(tensor.dtype), copy=True)
            for name, tensor in tensors.items()
        }
        return list(zip(tensors.values(), self._values.values(), strict=True))

    @torch.no_grad()
    def _update(self) -> None:
        self.steps += 1
        span = 1 + SHARE * (self.steps - 1) * min(1, self.steps / RAMP)
        pairs = self._pairs()
        torch._foreach_lerp_(
            [value for _, value in pairs],
            [tensor.to(value.dtype) for tensor, value in pairs],
            1 / min(span, self.span or span),
        )


@torch.no_grad()
def _load(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, value in pairs:
        tensor.copy_(value)
