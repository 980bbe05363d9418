"""Counts the samples whose gradients are now in `.grad`."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.step.registry import ParameterRegistry


@dataclass
class Tally:
    shared: int = 0  # samples of all ranks, as of the last exchange of gradients
    local: int = 0  # this process's samples since then
    divisor: float = 0.0  # what this process's sum is divided by in .grad; 0 before any sample
    last_batch: int = 0
    backwards: int = 0  # since the last step
    touched: list[str] = field(default_factory=list)  # parameters that got a gradient
    noised: dict[str, int] = field(default_factory=dict)  # samples with noise, by parameter

    @property
    def size(self) -> int:
        return self.shared + self.local


class Group:
    def __init__(self, registry: ParameterRegistry) -> None:
        self._registry = registry
        self.restart(Tally())

    def restart(self, tally: Tally) -> None:
        self.tally = tally
        self._left: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # each gradient's version
        self._norms: Tensor | None = None

    def restart_if_zeroed(self) -> None:
        registry, tally = self._registry, self.tally
        zeroed = {}
        for held in registry.holdings:
            names = [name for name in tally.touched if name in held]
            # What no optimizer has stepped, none zeroes either.
            if names := [name for name in names if name in tally.noised] or names:
                zeroed[names[0]] = self._were_zeroed(registry.grads(names))
        if all(zeroed.values()):
            self.restart(Tally())
        elif any(zeroed.values()):
            raise ClippingError(
                f"{min(zeroed, key=zeroed.__getitem__)} still holds an earlier gradient, but "
                "another optimizer's were zeroed. The optimizers of one clipper share a Group: "
                "zero them together, or attach each part of the model on its own"
            )

    def is_in(self, names: list[str], allow_edits: bool) -> bool:
        """Whether these parameters still hold the Group. It reads no value unless one changed."""
        grads = self._registry.grads(names)
        if not self._were_edited(grads):
            return bool(grads)
        return allow_edits and not self._were_zeroed(grads)

    def divide_by(self, divisor: float) -> None:
        if self.tally.divisor not in (0, divisor):
            torch._foreach_mul_(
                self._registry.grads(self.tally.touched), self.tally.divisor / divisor
            )
        self.tally.divisor = divisor

    def remember(self, touched: Iterable[str] = (), norms: Tensor | None = None) -> None:
        """Note the gradients as we leave them."""
        self.tally.touched = list(dict.fromkeys([*self.tally.touched, *touched]))
        grads = self._registry.grads(self.tally.touched)
        self._left = {id(grad): (weakref.ref(grad), grad._version) for grad in grads}
        if norms is not None:
            self._norms = norms if self._norms is None else self._norms.sum() + norms.sum()

    def _version_left(self, grad: Tensor) -> int | None:
        reference, version = self._left.get(id(grad), (None, None))
        return version if reference is not None and reference() is grad else None

    def _were_edited(self, grads: list[Tensor]) -> bool:
        return any(self._version_left(grad) != grad._version for grad in grads)

    def _were_zeroed(self, grads: list[Tensor]) -> bool:
        """Values decide, since `.grad.data.zero_()` leaves no other trace."""
        replaced = self._left and all(self._version_left(grad) is None for grad in grads)
        if not grads or (replaced and not self.tally.backwards):
            return True
        if has_values(grads):
            return False
        # Samples whose gradients happen to be zero still count.
        return self._were_edited(grads) or (self._norms is not None and has_values([self._norms]))


def has_values(tensors: list[Tensor]) -> bool:
    """Whether any element is not zero. One small tensor usually settles it."""
    dense = [t.coalesce().values() if t.is_sparse else t for t in tensors]
    filled = sorted((t for t in dense if t.numel()), key=Tensor.numel)
    if not filled or filled[0].any():
        return bool(filled)
    peaks = torch._foreach_norm(filled, torch.inf)
    return bool(torch.stack([peak.to(peaks[0].device) for peak in peaks]).any())
