"""What clipping must know about FSDP2, where the graph holds gathered copies of the parameters."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ndsgd_kernels.clipping._torch.saved import inspector
from ndsgd_kernels.clipping.distributed import Ranks
from ndsgd_kernels.clipping.errors import ClippingError

Result = TypeVar("Result")


class Shards:
    """The sharded parameters of a model; false if it has none."""

    def __init__(self, model: nn.Module) -> None:
        fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and absent if unused
        self._modules: list[Any] = (
            [each for each in model.modules() if isinstance(each, fsdp.FSDPModule)] if fsdp else []
        )
        self._groups = [group for module in self._modules for group in _groups_of(module)]
        self._gathered = [
            each
            for group in self._groups
            for each in group.fsdp_params
            if hasattr(each, "_unsharded_param")
        ]

    def __bool__(self) -> bool:
        return bool(self._groups)

    def owners(self) -> dict[int, nn.Parameter]:
        """The sharded parameter behind each gathered one, by the gathered one's id."""
        return {id(each._unsharded_param): each.sharded_param for each in self._gathered}

    def unreduced_grads(self) -> dict[int, Tensor]:
        """What backwards without gradient sync have left, by the sharded parameter's id."""
        return {
            id(each.sharded_param): grad
            for each in self._gathered
            for grad in (each.unsharded_accumulated_grad, each._unsharded_param.grad)
            if grad is not None
        }

    def ranks(self) -> Ranks:
        group = self._groups[0]
        syncs = group.reduce_grads and group.all_reduce_grads
        return Ranks(group.mesh_info.mesh.get_all_groups(), syncs)

    @contextmanager
    def without_exchange(self) -> Iterator[None]:
        """The pass that finds the norms has no gradient to exchange."""
        settings = [group.reduce_grads for group in self._groups]
        try:
            for group in self._groups:
                group.reduce_grads = False
            yield
        finally:
            for group, setting in zip(self._groups, settings, strict=True):
                group.reduce_grads = setting

    def with_weights(self, work: Callable[[], Result]) -> Result:
        """Do work that may revisit nodes. If any rank's needs a freed weight, all ranks gather."""
        if not self:
            return work()
        results = []
        token = inspector.set(_inspect)
        try:
            with suppress(_WeightsFreed):
                results.append(work())
            if self.ranks().total(torch.tensor(int(not results), device=self._groups[0].device)):
                for module in self._modules:
                    module.unshard()
            return results[0] if results else work()
        finally:
            inspector.reset(token)


class _WeightsFreed(Exception):
    pass


def _inspect(slots: list[Any]) -> None:
    if any(slot.unpack_hook is not None for slot in slots):
        raise ClippingError(
            "an op that must be run again, for the general rule or a derived weight, lies in a "
            "checkpointed or offloaded region of a sharded model. Move it out of the region"
        )
    tensors = (slot.data for slot in slots if slot.data is not None)
    if any(tensor.numel() and not tensor.untyped_storage().size() for tensor in tensors):
        raise _WeightsFreed


def _groups_of(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    # Torch 2.11 has one group to a module.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def local_offset(tensor: Any) -> int:
    """How many of the whole tensor's elements come before this rank's."""
    if is_distributed(tensor):
        for axis, placement in enumerate(tensor.placements):
            if placement.is_shard() and (size := tensor.shape[placement.dim]):
                rows = -(-size // tensor.device_mesh.size(axis))
                return tensor.device_mesh.get_local_rank(axis) * rows * (tensor.numel() // size)
    return 0
