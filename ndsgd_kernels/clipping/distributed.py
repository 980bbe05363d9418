"""What changes when a Group spans the ranks of DistributedDataParallel."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class Ranks:
    """The processes whose gradients are averaged after a backward, if `syncs`."""

    group: "dist.ProcessGroup"
    syncs: bool

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group)

    def agree(self, count: int, seed: int, device: torch.device) -> tuple[int, int]:
        """The ranks' total count, and the first rank's seed."""
        mine = [count, seed if dist.get_rank(self.group) == 0 else 0]
        both = torch.tensor(mine, device=device)
        dist.all_reduce(both, group=self.group)
        total, seed = both.tolist()
        return total, seed


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module inside DistributedDataParallel and `torch.compile`."""
    while True:
        if isinstance(model, DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def active_ranks(model: nn.Module) -> Ranks | None:
    """To be called during the model's forward."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    return wrapper and Ranks(wrapper.process_group, wrapper.require_backward_grad_sync)
