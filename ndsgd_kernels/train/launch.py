"""Where a run trains: on the GPU if there is one, and on every rank under torchrun."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ndsgd_kernels.common import ranks
from ndsgd_kernels.train import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @staticmethod
    def current() -> "World":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        size = ranks.count()
        return World(device, dist.get_rank() if size > 1 else 0, size)

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone; every rank gets its result, or its refusal."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except InputError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]


@contextmanager
def joined() -> Iterator[None]:
    """Join the process group that torchrun describes, if it started this process."""
    if not dist.is_available() or not dist.is_torchelastic_launched() or dist.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    try:
        yield
        dist.barrier()  # or a rank may exit while gloo's threads are still at work
    finally:
        dist.destroy_process_group()
