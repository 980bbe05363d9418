"""Routes `backward()` and `step()` to the attached clippers.

Torch has no hook that sees a whole graph, so while any clipper is attached this module stands in
for the function that starts the autograd engine.
"""

import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ndsgd_kernels.clipping._torch import eager, engine, recurrent
from ndsgd_kernels.clipping._torch.stand_ins import Function, StandIn
from ndsgd_kernels.clipping.analysis.graph import Snapshot
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.recording import tape
from ndsgd_kernels.clipping.recording.marks import marks_of
from ndsgd_kernels.clipping.request import Request
from ndsgd_kernels.clipping.step import stepping
from ndsgd_kernels.clipping.step.state import State


class Handler(Protocol):
    state: State

    def claim(self, leaves: list[Tensor]) -> dict[int, str]:
        """The names, by id, of the leaves that this handler clips."""

    def backward(self, request: Request) -> None: ...


_handlers: dict[int, weakref.ref[Handler]] = {}
_installed = ExitStack()  # what undoes the stand-ins, while they stand
_lock = threading.RLock()


def handlers() -> list[Handler]:
    found = (reference() for reference in list(_handlers.values()))
    return [handler for handler in found if handler is not None]


def install(handler: Handler) -> None:
    """Until `uninstall`, or until the handler is collected along with its model."""
    with _lock:
        is_first, key = not _handlers, id(handler)
        _handlers[key] = weakref.ref(handler, lambda _: _forget(key))
        if not is_first:
            return
        eagerly = torch.compiler.disable
        _installed.enter_context(register_optimizer_step_pre_hook(eagerly(_before_step)))
        _installed.enter_context(register_optimizer_step_post_hook(eagerly(_after_step)))
        for owner, name, handle in [
            (torch.autograd, engine.ENTRY, eagerly(_run_backward)),
            (torch.amp.GradScaler, "scale", _scale),
            (Tensor, "register_hook", _register_hook),
            *((Tensor, name, tape.without_gradient) for name in ("detach", "argmax", "argmin")),
            *eager.stand_ins(),
            *recurrent.stand_ins(),
        ]:
            _installed.callback(StandIn(owner, name, handle).remove)


def uninstall(handler: Handler) -> None:
    _forget(id(handler))


def _forget(key: int) -> None:
    with _lock:
        if _handlers.pop(key, None) is not None and not _handlers:
            _installed.close()


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> stepping.Arguments:
    for handler in handlers():
        args, kwargs = stepping.before_step(handler.state, optimizer, (args, kwargs))
    return args, kwargs


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for handler in handlers():
        stepping.after_step(handler.state, optimizer)


def _scale(plain: Function, scaler: torch.amp.GradScaler, outputs: Any) -> Any:
    """Marks a scaled loss, which would otherwise pass for one with large gradients."""
    scaled = plain(scaler, outputs)
    for each in tape.tensors_in(scaled) if scaler.is_enabled() else ():
        if each.grad_fn is not None:
            marks_of(each.grad_fn).is_scaled = True
    return scaled


def _register_hook(plain: Function, tensor: Tensor, hook: Function) -> Any:
    """Marks a node whose gradient may change, so that no norm is taken past it."""
    if tensor.grad_fn is not None:
        marks_of(tensor.grad_fn).is_hooked = True
    return plain(tensor, hook)


def _run_backward(plain: Function, t_outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    roots = t_outputs
    if not kwargs.get("accumulate_grad"):
        return plain(roots, *args, **kwargs)
    grads, retain_graph, create_graph, inputs = args
    if not all(isinstance(root, GradientEdge) or root.requires_grad for root in roots):
        return plain(roots, *args, **kwargs)
    snapshot = Snapshot(list(map(_node, roots)))
    wanted = set(map(_node, inputs))
    leaves = [leaf for node, leaf in snapshot.leaves.items() if node in wanted or not wanted]
    claims = [(handler, names) for handler in handlers() if (names := handler.claim(leaves))]
    if not claims:
        return plain(roots, *args, **kwargs)
    _check(next(iter(claims[0][1].values())), roots, create_graph)
    loss, grad = roots[0], grads[0]
    if len(roots) > 1 or loss.ndim or loss.is_leaf:
        with torch.enable_grad():
            terms = [(root * g.detach()).sum() for root, g in zip(roots, grads, strict=True)]
            loss = sum(terms[1:], terms[0])
        grad, snapshot = torch.ones_like(loss), Snapshot([loss.grad_fn])
    snapshot.read_marks()
    clipped = {key for _, names in claims for key in names}
    others: list[Any] = [leaf for leaf in leaves if id(leaf) not in clipped]
    others += [each for each in inputs if not hasattr(_node(each), "variable")]
    # One thread keeps the hooks of a pass in the caller's context, backend choice included.
    with torch.no_grad(), torch.autograd.set_multithreading_enabled(False), engine.through(plain):
        while claims:
            handler, names = claims.pop()
            keep = retain_graph or bool(claims)
            handler.backward(Request(loss, grad, snapshot, names, others, keep))
            others = []
    return ()


def _check(name: str, roots: Sequence[Any], create_graph: bool) -> None:
    if create_graph or not all(isinstance(root, Tensor) for root in roots):
        raise ClippingError(
            f"the clipped gradient of {name} takes a backward from tensors, without create_graph. "
            "Use torch.autograd.grad for other derivatives"
        )
    if engine.is_running():
        raise ClippingError(
            f"{name} gets its gradient from a backward inside another, as under a hand-written "
            "reentrant checkpoint or a cached (GradCache) loss, so no pass sees a whole sample. "
            "Use torch.utils.checkpoint, or the loss without its cache"
        )


def _node(end: Tensor | GradientEdge) -> Any:
    return end.node if isinstance(end, GradientEdge) else end.grad_fn or get_gradient_edge(end).node
