"""Carries a layout from an op's output to its inputs, from shapes and saved axes alone."""

import math
from collections.abc import Callable, Sequence

from ndsgd_kernels.clipping.graph import Shape, Vertex, signed
from ndsgd_kernels.clipping.ownership import kinds
from ndsgd_kernels.clipping.ownership.layout import Layout

# Per input, the axis that the samples' axis came from, or None if all samples share that input.
# None in place of the list means that the rule cannot tell.
Axes = Sequence[int | None] | None
AxisRule = Callable[[Vertex, Shape, int], Axes]


def flow(vertex: Vertex, output: int, layout: Layout) -> list[Layout | None] | None:
    """Each input's layout (None if the samples share it), or None if only a probe can tell."""
    shape = vertex.shapes[output]
    if _keeps_order(vertex, shape):
        return [layout] * len(vertex.inputs)
    rule = _RULES.get(vertex.kind)
    place = layout.locate(shape)
    if place is None:
        return None
    axes = rule(vertex, shape, place[0]) if rule else None
    if vertex.kind == "Repeat":
        axes = _repeat(vertex, shape, *place)
    if axes is None:
        return None
    layouts: list[Layout | None] = []
    for edge, axis in zip(vertex.inputs, axes, strict=False):
        if edge is None or axis is None:
            layouts.append(None)
            continue
        source = edge[0].shapes[edge[1]]
        if not 0 <= axis < len(source) or source[axis] != shape[place[0]]:
            return None
        run = place[1] * math.prod(source[axis + 1 :])
        layouts.append(Layout(layout.slots, run, layout.owners))
    return layouts + [None] * (len(vertex.inputs) - len(layouts))


def _keeps_order(vertex: Vertex, shape: Shape) -> bool:
    kind = vertex.kind
    if kind in kinds.RESHAPES:
        return True
    if kind in kinds.ELEMENTWISE or kind == "Slice":
        return all(edge is None or edge[0].shapes[edge[1]] == shape for edge in vertex.inputs)
    if kind == "CopySlices":
        inner = getattr(vertex.node, "_wrapped_node", None)
        return inner is not None and Vertex(inner).kind in kinds.ELEMENTWISE and _is_unary(vertex)
    return kind == "AsStrided" and _reshapes_a_product(vertex, shape)


def _is_unary(vertex: Vertex) -> bool:
    return not any(vertex.inputs[1:])


def _reshapes_a_product(vertex: Vertex, shape: Shape) -> bool:
    """An in-place op after a Linear on three axes leaves this view of a row-major matrix."""
    base = vertex
    while base.kind in ("AsStrided", "CopySlices") and (edge := base.inputs[0]):
        base = edge[0]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return (
        base.kind == "Addmm"
        and math.prod(base.shapes[0]) == math.prod(shape)
        and list(vertex.setting("stride")) == strides
    )


def _axis(saved: int, ndim: int) -> int:
    return signed(saved) % max(ndim, 1)


def _broadcast_axis(vertex: Vertex, index: int, shape: Shape, axis: int) -> int | None:
    if vertex.inputs[index] is None:
        return None
    source = vertex.input_shape(index)
    aligned = axis - len(shape) + len(source)
    return aligned if aligned >= 0 and source[aligned] != 1 else None


def _elementwise(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    return [_broadcast_axis(vertex, index, shape, axis) for index in range(len(vertex.inputs))]


def _permute(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    if vertex.kind == "Permute":
        return [_axis(vertex.setting("dims")[axis], len(shape))]
    if vertex.kind == "T":
        return [len(shape) - 1 - axis]
    first, second = (_axis(vertex.setting(name), len(shape)) for name in ("dim0", "dim1"))
    return [{first: second, second: first}.get(axis, axis)]


def _along_axes(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    if vertex.kind == "IndexSelect" and _reads_a_table(vertex):
        return [None]
    saved = getattr(vertex.node, f"_saved_{kinds.ALONG_AXES[vertex.kind]}", None)
    saved = [saved] if isinstance(saved, int) else saved
    if not saved:
        return None
    source_ndim = max(len(edge[0].shapes[edge[1]]) for edge in vertex.inputs if edge)
    ndim = source_ndim + (vertex.kind == "Stack")
    worked = {_axis(each, ndim) for each in saved}
    if source_ndim > len(shape):
        source = [each for each in range(ndim) if each not in worked][axis]
    elif axis in worked:
        return None
    else:
        source = axis - (vertex.kind == "Stack" and axis > min(worked))
    return [source] * len(vertex.inputs)


def _batch_first(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    return [0] if axis == 0 else None


def _pad(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    start = 2 * (len(shape) - 1 - axis)
    return None if any(vertex.setting("pad")[start : start + 2]) else [axis]


def _repeat(vertex: Vertex, shape: Shape, axis: int, width: int) -> Axes:
    source = _broadcast_axis(vertex, 0, shape, axis)
    holds_whole_copies = source is None or width % vertex.input_shape(0)[source] == 0
    return [None if holds_whole_copies else source]


def _layer_norm(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    return [axis] if axis < len(shape) - len(vertex.setting("normalized_shape")) else None


def _batch_norm(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    # InstanceNorm folds the samples into the channels, and repeats its weights for each.
    return {0: [0], 1: [1, 0, 0]}.get(axis)


def _matmul(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    if vertex.kind == "Mv":
        return [0, None]
    columns, rows = len(shape) - 1, len(shape) - 2
    factors = [None if axis == columns else axis, None if axis == rows else axis]
    if len(vertex.inputs) == 2:
        return factors
    return [_broadcast_axis(vertex, 0, shape, axis), *factors]


def _grouped_matmul(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    return [0, None] if len(shape) == 2 and axis == 0 else None


def _attention(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    if axis >= len(shape) - 2:
        return None
    biases = [_broadcast_axis(vertex, i, shape, axis) for i in range(3, len(vertex.inputs))]
    return [axis] * 3 + biases


def _embedding(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    return [None] if axis < len(shape) - 1 and _is_unary(vertex) else None


def _index(vertex: Vertex, shape: Shape, axis: int) -> Axes:
    return [None] if _reads_a_table(vertex) else None


def _reads_a_table(vertex: Vertex) -> bool:
    return vertex.source(0)[0].leaf is not None


_RULES: dict[str, AxisRule] = {
    **dict.fromkeys(kinds.ELEMENTWISE, _elementwise),
    **dict.fromkeys(kinds.PERMUTES, _permute),
    **dict.fromkeys(kinds.ALONG_AXES, _along_axes),
    **dict.fromkeys(kinds.BATCH_FIRST, _batch_first),
    **dict.fromkeys(kinds.LAYER_NORMS, _layer_norm),
    **dict.fromkeys(kinds.BATCH_NORMS, _batch_norm),
    **dict.fromkeys(kinds.MATMULS, _matmul),
    **dict.fromkeys(kinds.ATTENTION, _attention),
    **dict.fromkeys(("Embedding", "EmbeddingBag"), _embedding),
    "ConstantPadNd": _pad,
    "Index": _index,
    "GroupedMm": _grouped_matmul,
}
