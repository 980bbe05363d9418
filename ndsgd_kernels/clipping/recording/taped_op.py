"""An op that autograd did not record, in the form of an autograd node."""

import functools
from typing import Any

from torch import Tensor

from ndsgd_kernels.clipping._torch.dispatch import Schema
from ndsgd_kernels.clipping._torch.nodes import NESTED, Shape
from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.recording.marks import Value

NOTHING: Value = (None, 0)


class TapedOp:
    """Its operands are its tensor arguments, with the indices and masks last.

    Unlike a node, it knows the shapes of operands that take no gradient. Of their values it keeps
    only the indices, unless its kind is unknown: then it keeps all, so that it can be run again.
    """

    __slots__ = ("arguments", "kind", "next_functions", "operand_shapes", "rerun", "shapes")

    def __init__(
        self,
        kind: str,
        shapes: tuple[Shape, ...],
        operands: tuple[Value, ...] = (),
        operand_shapes: tuple[Shape, ...] = (),
        arguments: dict[str, Any] | None = None,
    ) -> None:
        self.kind, self.shapes, self.arguments = kind, shapes, arguments or {}
        self.next_functions, self.operand_shapes = operands, operand_shapes
        self.rerun: tuple[Any, dict[str, Any], list[Tensor]] | None = None

    def __getattr__(self, name: str) -> Any:
        """Arguments go by the names that a node gives them: `_saved_dim`."""
        try:
            return self.arguments[name.removeprefix("_saved_")]
        except KeyError:
            raise AttributeError(name) from None


@functools.cache
def _known_kinds() -> dict[str, str]:
    return {kind.lower(): kind for kind in (*kinds.KNOWN, "AsStrided")}


def kind_for(schema: Schema) -> str:
    """The kind of node that autograd would make: 'native_layer_norm' gives 'NativeLayerNorm'."""
    name = schema.name.replace("_", "")
    return _known_kinds().get(name) or (kinds.POINTWISE if schema.is_pointwise else schema.name)


def shape_of(tensor: Tensor) -> Shape:
    return NESTED if tensor.is_nested else tuple(tensor.shape)
