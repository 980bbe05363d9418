"""Sums over the ranks of torch.distributed, so that every rank takes the same decision."""

import torch.distributed as dist
from torch import Tensor


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def total(value: Tensor) -> Tensor:
    """The sum of `value` over all ranks; `value` itself in a single process."""
    if count() > 1:
        value = value.clone()
        dist.all_reduce(value)
    return value
