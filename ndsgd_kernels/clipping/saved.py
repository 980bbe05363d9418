"""Reading the tensors that autograd nodes saved, when something else manages their memory.

`torch.utils.checkpoint` recomputes them and hands each out once. FSDP frees the weights among them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

# Shown the saved tensors of nodes about to be revisited, while a sharded model is measured.
inspector: ContextVar[Callable[[list[Any]], None] | None] = ContextVar("inspector", default=None)


@functools.cache
def _slot_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _slots(node: Any) -> Iterator[Any]:
    for name in _slot_names(node.__class__):
        slots = getattr(node, name)
        yield from filter(None, slots if isinstance(slots, tuple) else [slots])


def _frame(slot: Any) -> Any:
    """The checkpointed region that owns this saved tensor, if any."""
    hook = slot.unpack_hook
    if hook is None or not isinstance(slot.data, checkpoint._Holder):
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    return cells["frame"].cell_contents


def is_checkpointed(node: Any) -> bool:
    return any(map(_frame, _slots(node)))


def peek(node: Any, name: str) -> Tensor:
    """Read a saved tensor, and put it back for the node if a checkpoint recomputed it."""
    slot = getattr(node, f"_raw_saved_{name}")
    if (frame := _frame(slot)) is None:
        return getattr(node, f"_saved_{name}")
    task = torch._C._current_graph_task_id()
    if task == -1:
        with revisiting([node]):
            return getattr(node, f"_saved_{name}")
    tensor = getattr(node, f"_saved_{name}")
    handle = slot.data.handles[task] = checkpoint._Handle()
    frame.recomputed[task][handle] = tensor
    return tensor


@contextmanager
def revisiting(nodes: Sequence[Any]) -> Iterator[None]:
    """Around running these nodes outside a whole backward pass."""
    slots = [slot for node in nodes for slot in _slots(node)]
    if inspect := inspector.get():
        inspect(slots)
    yield
    # Most of what was recomputed is left unclaimed.
    for frame in filter(None, map(_frame, slots)):
        frame.recomputed.clear()
