"""Sums over the ranks of torch.distributed, so that every rank takes the same decision."""

from collections import deque

import torch.distributed as dist
from torch import Tensor

# Gloo's worker thread drops its reference to a collective a moment after finishing it. If that is
# the last one, it frees a Python tensor, which aborts an interpreter that is shutting down.
_latest_collectives: deque[object] = deque(maxlen=8)
_SMALL = 1024  # elements; of larger sums only one is kept


def count(group: "dist.ProcessGroup | None" = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def total(value: Tensor, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """The sum of `value` over the group's ranks, or all; `value` itself in a single process."""
    if count(group) > 1:
        value = value.clone()
        collective = dist.all_reduce(value, group=group, async_op=True)
        collective.wait()
        if value.numel() > _SMALL:
            _latest_collectives.clear()
        _latest_collectives.append(collective)
    return value
