"""Starts the autograd engine without going through the stand-in for `backward()`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

# Every `backward()` and `autograd.grad` ends in this function of `torch.autograd`.
ENTRY = "_engine_run_backward"

_start: ContextVar[Callable[..., Any]] = ContextVar("start")


@contextmanager
def through(start: Callable[..., Any]) -> Iterator[None]:
    """Start the engine with this in the block: what stood at `ENTRY` before the stand-in."""
    token = _start.set(start)
    try:
        yield
    finally:
        _start.reset(token)


def accumulate(
    roots: Sequence[Tensor | GradientEdge],
    grads: Sequence[Tensor],
    inputs: Sequence[Tensor | GradientEdge],
    retain_graph: bool,
) -> None:
    """An ordinary backward that stops at `inputs`, which may be edges inside the graph."""
    start = _start.get()
    options = {"allow_unreachable": True, "accumulate_grad": True}
    start(tuple(roots), tuple(grads), retain_graph, False, tuple(inputs), **options)


def is_running() -> bool:
    """Whether this code was called from inside a backward pass, by a hook or a Function."""
    return torch._C._current_graph_task_id() != -1


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def next_node_number() -> int:
    """Autograd numbers the nodes of each thread in the order in which it makes them."""
    return torch.autograd._get_sequence_nr()
