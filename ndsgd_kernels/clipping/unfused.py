"""Keeps each use of a parameter an autograd node of its own, inside an attached forward.

Compiled regions, reentrant checkpoints and fused recurrent layers each hide theirs behind one node.
Everywhere else the stand-ins below call torch's own functions.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_active = ContextVar("unfused", default=False)
_reentrant_checkpoint = CheckpointFunction.apply


@contextmanager
def unfused() -> Iterator[None]:
    token = _active.set(True)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _active.reset(token)


def _checkpoint(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    if not _active.get():
        return _reentrant_checkpoint(function, preserve_rng_state, *args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def _recurrent(name: str, x: Tensor, *args: Any) -> Any:
    if not (_active.get() and torch.is_grad_enabled()):
        return getattr(torch, name)(x, *args)
    is_packed = isinstance(args[0], Tensor) and args[0].dtype == torch.int64
    overload = getattr(getattr(torch.ops.aten, name), "data" if is_packed else "input")
    if name == "lstm" and not x.requires_grad and any(w.requires_grad for w in args[1 + is_packed]):
        x = x.detach().requires_grad_()  # or the decomposition takes it for inference, and fuses
    output, *states = torch._decomp.decomposition_table[overload](x, *args)
    # Torch 2.11 gives an LSTM's final states an extra axis.
    return output, *(state.flatten(0, -3) for state in states)


STAND_INS: list[tuple[object, str, object]] = [
    (CheckpointFunction, "apply", staticmethod(_checkpoint)),
    *((torch._VF, name, partial(_recurrent, name)) for name in _RECURRENT),
]
