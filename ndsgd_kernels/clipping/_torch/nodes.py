"""Reads and runs single autograd nodes."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ndsgd_kernels.clipping._torch import saved

Node = Any
Shape = tuple[int, ...]

# A nested tensor's shape. Its components have no sizes in common.
NESTED: Shape = (-1,)


def accumulator_type() -> type:
    """The class of the node that stands for a leaf tensor."""
    return torch._C._functions.AccumulateGrad


@functools.cache
def kind_of(name: str) -> str:
    """'AddmmBackward0' gives 'Addmm'. A user's Function has no digit, and keeps its suffix."""
    return re.sub(r"^torch::autograd::|Backward(AutogradNestedTensor)?\d$", "", name)


def output_shapes(node: Node) -> tuple[Shape, ...]:
    """The shapes of the forward op's outputs."""
    outputs = node._input_metadata
    if len(outputs) == 1 and not outputs[0].is_nested_tensor:  # the usual case, in half the time
        return (tuple(outputs[0].shape),)
    return tuple([NESTED if each.is_nested_tensor else tuple(each.shape) for each in outputs])


def output_dtype(node: Node, output: int = 0) -> torch.dtype:
    return node._input_metadata[output].dtype


def output_device(node: Node) -> torch.device:
    return node._input_metadata[0].device


def number(node: Node) -> int:
    return node._sequence_nr()


def setting(node: Node, name: str) -> Any:
    """A saved argument that is not a tensor, or None if the op has none of that name."""
    return _signed(getattr(node, attribute_of(name), None))


def attribute_of(setting: str) -> str:
    return f"_saved_{setting}"


def _signed(value: Any) -> Any:
    """Nodes return a negative axis or index as an unsigned 64-bit number."""
    if type(value) is int:
        return value - 2**64 if value >= 2**63 else value
    return tuple(map(_signed, value)) if isinstance(value, tuple | list) else value


def all_settings(node: Node) -> dict[str, Any]:
    """Everything but saved tensors that the node's backward may depend on."""
    if is_python(node):
        return dict(vars(node))
    names = (name.removeprefix("_saved_") for name in dir(node) if name.startswith("_saved_"))
    return {name: setting(node, name) for name in names if not saved.has(node, name)}


def in_place_op(node: Node) -> str | None:
    """The kind of the op that a CopySlices node applied to a view."""
    inner = getattr(node, "_wrapped_node", None)
    return None if inner is None else kind_of(inner.name())


def is_python(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def run(node: Node, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """The gradient for each of the node's edges. Call it between passes; it frees nothing."""
    with saved.revisiting([node]):
        if not is_python(node):
            return _as_tuple(node(*grads))
        results = _as_tuple(_apply(node, grads))
    # `backward` answers for every argument, but the graph has edges for tensors only.
    needed = (each for each, need in zip(results, node.needs_input_grad, strict=False) if need)
    return [None if to is None else next(needed) for to, _ in node.next_functions]


def _apply(node: Node, grads: Sequence[Tensor | None]) -> Any:
    """A Function does not show whether it expects None or zeros for an output that is unused.

    Where it takes both they mean the same, so the one that it rejects tells.
    """
    try:
        return node.apply(*grads)
    except Exception:
        if all(grad is not None for grad in grads):
            raise
    filled = (
        torch.zeros(like.shape, dtype=like.dtype, device=like.device) if grad is None else grad
        for grad, like in zip(grads, node._input_metadata, strict=True)
    )
    return node.apply(*filled)


def _as_tuple(results: Any) -> tuple[Tensor | None, ...]:
    return results if isinstance(results, tuple) else (results,)


@contextmanager
def without_hooks(leaves: Sequence[Tensor]) -> Iterator[None]:
    """A user's hook on a parameter is to see the clipped gradient, once."""
    tables = [hooks for leaf in leaves if (hooks := leaf._backward_hooks)]
    contents = [dict(hooks) for hooks in tables]
    for hooks in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in zip(tables, contents, strict=True):
            hooks.update(entries)


@contextmanager
def skipping(node: Node, arguments: Sequence[int]) -> Iterator[None]:
    """Tell a Python Function that these arguments need no gradient."""
    needs = node.needs_input_grad
    node.needs_input_grad = tuple(need and i not in arguments for i, need in enumerate(needs))
    try:
        yield
    finally:
        node.needs_input_grad = needs
