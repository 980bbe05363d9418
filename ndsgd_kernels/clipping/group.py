"""Counts the samples whose gradients are now in `.grad`."""

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

Parameters = dict[str, nn.Parameter]


@dataclass
class Group:
    shared: int = 0  # samples of all ranks, as of the last exchange of gradients
    local: int = 0  # this process's samples since then
    divisor: float = 0.0  # what this process's sum is divided by in .grad; 0 before any sample
    last_batch: int = 0
    backwards: int = 0  # since the last step
    touched: list[str] = field(default_factory=list)  # parameters that got a gradient
    noised: dict[int, int] = field(default_factory=dict)  # samples with noise, by optimizer

    def __post_init__(self) -> None:
        self._left: dict[str, tuple[weakref.ref[Tensor], int]] = {}
        self._norms: Tensor | None = None

    @property
    def size(self) -> int:
        return self.shared + self.local

    def grads(self, parameters: Parameters) -> dict[str, Tensor]:
        touched = (name for name in self.touched if name in parameters)
        return {name: grad for name in touched if (grad := parameters[name].grad) is not None}

    def divide_by(self, divisor: float, parameters: Parameters) -> None:
        grads = list(self.grads(parameters).values())
        if grads and self.divisor not in (0, divisor):
            torch._foreach_mul_(grads, self.divisor / divisor)
        self.divisor = divisor

    def remember(self, parameters: Parameters, norms: Tensor | None = None) -> None:
        """Note the gradients as we leave them."""
        grads = self.grads(parameters)
        self._left = {name: (weakref.ref(grad), grad._version) for name, grad in grads.items()}
        if norms is not None:
            self._norms = norms if self._norms is None else self._norms.sum() + norms.sum()

    def were_replaced(self, grads: dict[str, Tensor]) -> bool:
        return bool(self._left) and not any(self._is_ours(*each) for each in grads.items())

    def were_edited(self, grads: dict[str, Tensor]) -> bool:
        return any(
            not self._is_ours(name, grad) or self._left[name][1] != grad._version
            for name, grad in grads.items()
        )

    def were_zeroed(self, grads: dict[str, Tensor]) -> bool:
        """Values decide, since `.grad.data.zero_()` leaves no other trace."""
        if not grads or (not self.backwards and self.were_replaced(grads)):
            return True
        if has_values(list(grads.values())):
            return False
        # Samples whose gradients happen to be zero still count.
        return self.were_edited(grads) or (self._norms is not None and has_values([self._norms]))

    def _is_ours(self, name: str, grad: Tensor) -> bool:
        return name in self._left and self._left[name][0]() is grad


def has_values(tensors: list[Tensor]) -> bool:
    """Whether any element is not zero. One small tensor usually settles it."""
    dense = [t.coalesce().values() if t.is_sparse else t for t in tensors]
    filled = sorted((t for t in dense if t.numel()), key=Tensor.numel)
    if not filled or filled[0].any():
        return bool(filled)
    peaks = torch._foreach_norm(filled, torch.inf)
    return bool(torch.stack([peak.to(peaks[0].device) for peak in peaks]).any())
