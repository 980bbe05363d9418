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
    hook = slot and slot.unpack_hook
    if hook is None or not isinstance(slot.data, checkpoint._Holder):
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    return cells["frame"].cell_contents


def has(node: Any, name: str) -> bool:
    """Whether the node saves a tensor, or a list of them, under this name."""
    return hasattr(type(node), f"_raw_saved_{name}")


def holds_indices(node: Any) -> bool:
    """Whether a saved tensor may be an index or a mask, by which the op routes rows."""
    stored = (slot.data for slot in _slots(node) if slot.data is not None)
    return not all(isinstance(each, Tensor) and each.is_floating_point() for each in stored)


def is_checkpointed(node: Any) -> bool:
    return any(map(_frame, _slots(node)))


def peek(node: Any, name: str) -> Any:
    """Read a saved tensor, and put it back for the node if a checkpoint recomputed it.

    Some ops save a tuple under one name, and a Python Function saves one under "tensors".
    """
    attribute = "saved_tensors" if name == "tensors" else f"_saved_{name}"
    slots = getattr(node, f"_raw_saved_{name}", None)
    if not isinstance(slots, tuple):
        if slots is None or slots.unpack_hook is None:
            return getattr(node, attribute)
        return _peek(node, attribute, [slots], lambda tensor: [tensor])
    return _peek(node, attribute, slots, list)


def _peek(node: Any, attribute: str, slots: Sequence[Any], listed: Callable[[Any], list]) -> Any:
    frames = list(map(_frame, slots))
    if not any(frames):
        return getattr(node, attribute)
    if (task := torch._C._current_graph_task_id()) == -1:
        with revisiting([node]):
            return getattr(node, attribute)
    value = getattr(node, attribute)
    for slot, frame, tensor in zip(slots, frames, listed(value), strict=True):
        if frame is not None:
            handle = slot.data.handles[task] = checkpoint._Handle()
            frame.recomputed[task][handle] = tensor
    return value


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
