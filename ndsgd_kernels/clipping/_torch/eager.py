"""Keeps each use of a parameter an autograd node of its own, inside an attached forward.

Compiled regions, reentrant checkpoints and fused recurrent layers each hide theirs behind one node.
Everywhere else the stand-ins below call torch's own functions.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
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


def _recurrent(name: str, plain: Function, x: Tensor, *args: Any) -> Any:
    if not (_active.get() and torch.is_grad_enabled()):
        return plain(x, *args)
    is_packed = isinstance(args[0], Tensor) and args[0].dtype == torch.int64
    overload = getattr(getattr(torch.ops.aten, name), "data" if is_packed else "input")
    if name == "lstm" and not x.requires_grad and any(w.requires_grad for w in args[1 + is_packed]):
        x = x.detach().requires_grad_()  # or the decomposition takes it for inference, and fuses
    output, *states = torch._decomp.decomposition_table[overload](x, *args)
    # Torch 2.11 gives an LSTM's final states an extra axis.
    return output, *(state.flatten(0, -3) for state in states)


def stand_ins() -> list[tuple[object, str, Function]]:
    recurrent = ("lstm", "gru", "rnn_tanh", "rnn_relu")
    return [
        (CheckpointFunction, "apply", _checkpoint),
        *((torch._VF, name, partial(_recurrent, name)) for name in recurrent),
    ]
