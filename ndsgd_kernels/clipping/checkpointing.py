"""What clipping must know about `torch.utils.checkpoint`, which hands out a saved tensor once."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint


@functools.cache
def _slot_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _frame(slot: Any) -> Any:
    """The checkpointed region that owns this saved tensor, if any."""
    hook = slot.unpack_hook
    if hook is None or not isinstance(slot.data, checkpoint._Holder):
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    return cells["frame"].cell_contents


def _frames(node: Any) -> list[Any]:
    frames = []
    for name in _slot_names(node.__class__):
        slots = getattr(node, name)
        for slot in slots if isinstance(slots, tuple) else [slots]:
            if slot is not None and (frame := _frame(slot)) is not None:
                frames.append(frame)
    return frames


def is_checkpointed(node: Any) -> bool:
    return bool(_frames(node))


def peek(node: Any, name: str) -> Tensor:
    """Read a saved tensor, and put it back for the node if a checkpoint recomputed it."""
    tensor = getattr(node, f"_saved_{name}")
    slot = getattr(node, f"_raw_saved_{name}")
    if (frame := _frame(slot)) is not None:
        task = torch._C._current_graph_task_id()
        if task == -1:
            forget([node])
        else:
            handle = slot.data.handles[task] = checkpoint._Handle()
            frame.recomputed[task][handle] = tensor
    return tensor


def forget(nodes: Iterable[Any]) -> None:
    """Drop what was recomputed for these nodes; a partial pass leaves most of it unclaimed."""
    for node in nodes:
        for frame in _frames(node):
            frame.recomputed.clear()
