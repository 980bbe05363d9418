"""The Group: the samples whose gradients are now in `.grad`."""

import weakref
from collections.abc import Iterable, Mapping
from itertools import repeat
from operator import call, is_, ne
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch.step_internals import multiply_each, versions
from ndsgd_kernels.clipping.distributed import Ranks
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.step import scalars
from ndsgd_kernels.clipping.step.registry import ParameterRegistry
from ndsgd_kernels.clipping.step.scalars import Scalar, any_nonzero, is_known, or_one
from ndsgd_kernels.common.precision import widest


class Group:
    """All that is known of one Group. Zeroing the gradients ends it, and a new object follows."""

    def __init__(self, registry: ParameterRegistry) -> None:
        self._registry = registry
        self.token = object()  # marks the forward calls whose samples it holds
        self.size: Scalar = 0  # its samples, as far as this process knows them
        self.unshared: Scalar = 0  # those added here since the ranks last exchanged gradients
        self.divisor: Scalar = 0.0  # of this process's sum in .grad; 0 before any sample
        self.last_batch: Scalar = 0  # the size that weights a penalty with a backward of its own
        self.backwards = 0  # since the last step
        self.touched: dict[str, None] = {}  # the parameters that got a gradient, in order
        self.noised: dict[str, Scalar] = {}  # by parameter, how many samples have had their noise
        self.norms: list[Tensor] = []  # [B] for each backward
        self.ranks: Ranks | None = None
        self.statistics: Tensor | None = None  # for the tuner, summed over the backwards
        self.watched: tuple[Tensor, Tensor] | None = None  # a parameter and its earlier value
        # The gradients as we left them, and their versions:
        self._left: list[weakref.ref[Tensor]] = []
        self._versions: list[int] = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "shared": int(self.size - self.unshared),
            "local": int(self.unshared),
            "divisor": float(self.divisor),
            "last_batch": float(self.last_batch),
            "backwards": self.backwards,
            "touched": list(self.touched),
            "noised": {name: int(samples) for name, samples in self.noised.items()},
            "statistics": None if self.statistics is None else self.statistics.tolist(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.size, self.unshared = saved["shared"] + saved["local"], saved["local"]
        self.divisor, self.last_batch = saved["divisor"], saved["last_batch"]
        self.backwards, self.noised = saved["backwards"], dict(saved["noised"])
        self.touched = dict.fromkeys(saved["touched"])
        if statistics := saved.get("statistics"):
            self.statistics = torch.tensor(statistics, dtype=torch.float64)

    def divide_by(self, divisor: Scalar) -> None:
        """Rescale what `.grad` already holds to a new divisor."""
        old, self.divisor = self.divisor, divisor
        if not (is_known(old, 0) or is_known(old, divisor)):
            ratio = old / or_one(divisor)
            multiply_each(self._registry.grads(self.touched), or_one(ratio))

    def remember(self, touched: Iterable[str] = ()) -> None:
        """Note the gradients as we leave them."""
        self.touched.update(zip(touched, repeat(None)))
        grads = self._registry.grads(self.touched)
        self._left, self._versions = list(map(weakref.ref, grads)), versions(grads)

    def has_ended(self, may_accumulate: bool) -> bool:
        """Whether the gradients were zeroed since we left them.

        On an accelerator the usual loops need no read: gradients set to None, gradients
        overwritten after a step, and gradients that show no edit.
        """
        grads = self._registry.grads(self.touched)
        if not grads:
            return True
        is_shared = len(self._registry.holdings) > 1 and self.noised  # one optimizer may lag
        is_remote = not scalars.is_on_host(grads[0])
        if may_accumulate and is_remote and not is_shared and self.is_unedited(grads):
            self._count_only_if_there(grads)
            return False
        zeroed = {}
        for held in self._registry.holdings:
            names = [name for name in self.touched if name in held]
            # What no optimizer has stepped, none zeroes either.
            if names := [name for name in names if name in self.noised] or names:
                zeroed[names[0]] = not self.is_in(self._registry.grads(names))
        if any(zeroed.values()) and not all(zeroed.values()):
            raise ClippingError(
                f"{min(zeroed, key=zeroed.__getitem__)} still holds an earlier gradient, but "
                "another optimizer's were zeroed. The optimizers of one clipper share a Group: "
                "zero them together, or attach each part of the model on its own"
            )
        return all(zeroed.values())

    def _count_only_if_there(self, grads: list[Tensor]) -> None:
        """`.grad.data.zero_()` and CUDA's `_foreach_zero_` leave no trace but the values."""
        is_there = torch.as_tensor(self._has_values(grads, edited=False))
        kept = is_there.to(widest(grads[0].device))
        self.size, self.unshared = self.size * kept, self.unshared * kept
        noised = {samples: samples * kept for samples in set(self.noised.values())}
        self.noised = {name: noised[samples] for name, samples in self.noised.items()}
        if not self.backwards:
            self.norms = []

    def is_unedited(self, grads: list[Tensor]) -> bool:
        if versions(grads) == self._versions and all(map(is_, map(call, self._left), grads)):
            return bool(grads)
        return bool(grads) and not any(self._edits(grads))

    def is_in(self, grads: list[Tensor]) -> Tensor | bool:
        """Whether these gradients, which may have been edited, still hold the Group."""
        if not grads:
            return False
        edits = self._edits(grads)
        if self._left and not self.backwards and all(edits):
            is_replaced = self._versions_left().keys().isdisjoint(map(id, grads))
            if is_replaced or not scalars.is_on_host(grads[0]):
                return False
        return self._has_values(grads, any(edits))

    def _has_values(self, grads: list[Tensor], edited: bool) -> Tensor | bool:
        found = any_nonzero(grads)
        if found is True or edited:
            return found
        # Samples whose gradients happen to be zero still count.
        return found | (any_nonzero(self.norms) ^ True)

    def _versions_left(self) -> dict[int, int]:
        """By the id of each gradient that still exists."""
        pairs = zip(map(call, self._left), self._versions, strict=True)
        return {id(grad): version for grad, version in pairs if grad is not None}

    def _edits(self, grads: list[Tensor]) -> list[bool]:
        """Whether each gradient was replaced or written to since we left it."""
        return list(map(ne, map(self._versions_left().get, map(id, grads)), versions(grads)))
