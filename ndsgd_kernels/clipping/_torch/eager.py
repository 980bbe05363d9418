"""Keeps each use of a parameter an autograd node of its own, inside an attached forward.

Compiled regions and reentrant checkpoints each hide theirs behind one node.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from ndsgd_kernels.clipping._torch.stand_ins import Function

_active = ContextVar("unfused", default=False)
_lock = threading.Lock()
_stance = ExitStack()
_threads_inside = 0


@contextmanager
def unfused() -> Iterator[None]:
    """The compiler's stance is global, so the last thread to leave is the one to restore it."""
    global _threads_inside
    with _lock:
        if not _threads_inside:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _threads_inside += 1
    token = _active.set(True)
    try:
        yield
    finally:
        _active.reset(token)
        with _lock:
            _threads_inside -= 1
            if not _threads_inside:
                _stance.close()


def _checkpoint(plain: Function, function: Function, preserve_rng_state: bool, *args: Any) -> Any:
    if not _active.get():
        return plain(function, preserve_rng_state, *args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def stand_ins() -> list[tuple[object, str, Function]]:
    return [(CheckpointFunction, "apply", _checkpoint)]


def is_active() -> bool:
    """Whether this is an attached model's training forward, or its backward's recomputation."""
    return _active.get() and torch.is_grad_enabled()
