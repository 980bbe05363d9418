"""The private torch APIs behind the Group's bookkeeping and its tuner."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, methodcaller

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ndsgd_kernels.clipping._torch.nodes import Node


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """How often each tensor was written in place. Writes through `.data` are not counted."""
    return list(map(attrgetter("_version"), tensors))


def members(modules: Iterable[nn.Module]) -> list[object]:
    """The children and the parameters that these modules hold directly, without a Python loop."""
    tables = chain.from_iterable(map(attrgetter("_modules", "_parameters"), modules))
    return list(chain.from_iterable(map(methodcaller("values"), tables)))


def multiply_each(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    if not isinstance(factor, Tensor):
        torch._foreach_mul_(list(tensors), factor)
        return
    by_device = defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor)
    for device, each in by_device.items():
        torch._foreach_mul_(each, factor.to(device))


def largest_magnitudes(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), torch.inf)


def running_ddp() -> DistributedDataParallel | None:
    return DistributedDataParallel._get_active_ddp_module()


def is_joining(wrapper: DistributedDataParallel) -> bool:
    return wrapper._join_config.enable


def saved_tensor(node: Node, name: str) -> Tensor | None:
    """None if the node did not save it, or if reading it could rerun a checkpointed region."""
    slot = getattr(node, f"_raw_saved_{name}", None)
    if slot is None or (slot.unpack_hook is not None and not isinstance(slot.data, Tensor)):
        return None
    return getattr(node, f"_saved_{name}")
