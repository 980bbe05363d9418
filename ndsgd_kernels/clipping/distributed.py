"""A Group that spans processes, and how DistributedDataParallel makes one."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ndsgd_kernels.clipping._torch.step_internals import is_joining, running_ddp
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.common import ranks


@dataclass(frozen=True)
class Ranks:
    """The processes whose gradients are averaged after a backward, if `syncs`."""

    groups: list["dist.ProcessGroup"]  # one for each axis of the mesh
    syncs: bool

    @property
    def size(self) -> int:
        return math.prod(map(dist.get_world_size, self.groups))

    @property
    def is_first(self) -> bool:
        return not any(map(dist.get_rank, self.groups))

    def total(self, value: Tensor) -> Tensor:
        for group in self.groups:
            value = ranks.total(value, group)
        return value

    def concatenate(self, values: Tensor) -> Tensor:
        """Every rank's [n], whose lengths may differ, in the order of the ranks."""
        for group in reversed(self.groups):
            parts: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(parts, values.cpu(), group)
            values = torch.cat(parts).to(values.device)
        return values


def refuse_inner_wrappers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            raise ClippingError(
                f"{name or 'the model'} is a {type(module).__name__}. Only one "
                "DistributedDataParallel around the whole attached model is supported"
            )


def replicas() -> Ranks | None:
    """The ranks of the DistributedDataParallel whose forward is running, if one is."""
    wrapper = running_ddp()
    if wrapper is None:
        return None
    if wrapper.static_graph or is_joining(wrapper):
        raise ClippingError(
            "DistributedDataParallel's static_graph and join() assume one plain backward per "
            "forward. Leave them out; a rank that has run out of data can pass an empty batch"
        )
    return Ranks([wrapper.process_group], wrapper.require_backward_grad_sync)
