"""Routes `backward()` and `step()` to the attached clippers.

Torch has no hook that sees a whole graph, so while any clipper is attached this module stands in
for the function that starts the autograd engine.
"""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ndsgd_kernels.clipping import unfused
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.graph import Vertex, leaves_behind, walk
from ndsgd_kernels.clipping.step import stepping
from ndsgd_kernels.clipping.step.state import State

SCALED = "ndsgd_scaled"

_start_engine = torch.autograd._engine_run_backward
_scale_loss = torch.amp.GradScaler.scale
_installed: list[ExitStack] = []  # what undoes the stand-ins, while they stand


@dataclass
class Request:
    """A call of `backward()` on a scalar loss, as one clipper is to carry it out."""

    loss: Tensor
    grad: Tensor
    graph: list[Vertex]
    names: dict[int, str]  # the parameters to clip, by id
    others: list[Tensor | GradientEdge]  # what gets its ordinary gradient
    retain_graph: bool

    @cached_property
    def leaves(self) -> dict[int, Tensor]:
        found = (vertex.leaf for vertex in self.graph if vertex.leaf is not None)
        return {id(leaf): leaf for leaf in found if id(leaf) in self.names}


class Handler(Protocol):
    state: State

    def claim(self, leaves: list[Tensor]) -> dict[int, str]:
        """The names, by id, of the leaves that this handler clips."""

    def backward(self, request: Request) -> None: ...


_handlers: weakref.WeakSet[Handler] = weakref.WeakSet()


def handlers() -> list[Handler]:
    return list(_handlers)


def install(handler: Handler) -> None:
    _handlers.add(handler)
    if _installed:
        return
    stand_ins = [
        (torch.autograd, "_engine_run_backward", _run_backward),
        (torch.amp.GradScaler, "scale", _scale),
        *unfused.STAND_INS,
    ]
    _installed.append(stack := ExitStack())
    stack.enter_context(register_optimizer_step_pre_hook(_before_step))
    stack.enter_context(register_optimizer_step_post_hook(_after_step))
    for owner, name, stand_in in stand_ins:
        if name in vars(owner):
            stack.callback(setattr, owner, name, vars(owner)[name])
        else:
            stack.callback(delattr, owner, name)
        setattr(owner, name, stand_in)


def uninstall(handler: Handler) -> None:
    _handlers.discard(handler)
    if _installed and not _handlers:
        _installed.pop().close()


@torch._disable_dynamo
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> stepping.Arguments:
    for handler in handlers():
        args, kwargs = stepping.before_step(handler.state, optimizer, (args, kwargs))
    return args, kwargs


@torch._disable_dynamo
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for handler in handlers():
        stepping.after_step(handler.state, optimizer)


def _scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
    """Marks a scaled loss, which would otherwise pass for one with large gradients."""
    scaled = _scale_loss(scaler, outputs)
    if scaler.is_enabled() and (node := getattr(scaled, "grad_fn", None)) is not None:
        node.metadata[SCALED] = True
    return scaled


def accumulate(
    roots: Sequence[Tensor | GradientEdge],
    grads: Sequence[Tensor],
    inputs: Sequence[Tensor | GradientEdge],
    retain_graph: bool,
) -> None:
    """An ordinary backward that stops at `inputs`, which may be edges inside the graph."""
    options = {"allow_unreachable": True, "accumulate_grad": True}
    _start_engine(tuple(roots), tuple(grads), retain_graph, False, tuple(inputs), **options)


@torch._disable_dynamo
def _run_backward(t_outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    roots = t_outputs
    if not kwargs.get("accumulate_grad"):
        return _start_engine(roots, *args, **kwargs)
    grads, retain_graph, create_graph, inputs = args
    if not all(isinstance(root, GradientEdge) or root.requires_grad for root in roots):
        return _start_engine(roots, *args, **kwargs)
    reached = leaves_behind(map(_node, roots))
    wanted = set(map(_node, inputs))
    leaves = [leaf for node, leaf in reached.items() if node in wanted or not wanted]
    claims = [(handler, names) for handler in handlers() if (names := handler.claim(leaves))]
    if not claims:
        return _start_engine(roots, *args, **kwargs)
    if create_graph or not all(isinstance(root, Tensor) for root in roots):
        raise ClippingError(
            f"the clipped gradient of {next(iter(claims[0][1].values()))} takes a backward from "
            "tensors, without create_graph. Use torch.autograd.grad for other derivatives"
        )
    loss, grad = roots[0], grads[0]
    if len(roots) > 1 or loss.ndim or loss.is_leaf:
        with torch.enable_grad():
            terms = [(root * g.detach()).sum() for root, g in zip(roots, grads, strict=True)]
            loss = sum(terms[1:], terms[0])
        grad = torch.ones_like(loss)
    graph = walk([loss.grad_fn])
    clipped = {key for _, names in claims for key in names}
    others: list[Any] = [leaf for leaf in leaves if id(leaf) not in clipped]
    others += [each for each in inputs if not hasattr(_node(each), "variable")]
    # One thread keeps the hooks of a pass in the caller's context, backend choice included.
    with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        while claims:
            handler, names = claims.pop()
            keep = retain_graph or bool(claims)
            handler.backward(Request(loss, grad, graph, names, others, keep))
            others = []
    return ()


def _node(end: Tensor | GradientEdge) -> Any:
    return end.node if isinstance(end, GradientEdge) else end.grad_fn or get_gradient_edge(end).node
