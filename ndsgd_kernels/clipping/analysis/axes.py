"""What each op means for the axes: which axis of an operand each axis of the result came from.

The same table carries the samples forward from the inputs, and their gradients backward.
For [B, T, m] @ [B, m, n], the left operand's map is [0, 1, None] and the right one's [0, None, 2].
"""

import math
import re
from collections.abc import Callable

from ndsgd_kernels.clipping._torch import nodes, saved
from ndsgd_kernels.clipping._torch.nodes import Node, Shape
from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.analysis.graph import Vertex
from ndsgd_kernels.clipping.analysis.layout import Digit, Layout

# For each axis of the result: the operand's axis, None if every index draws on the same part of
# the operand, or MOVED if the op moves or combines the indices.
AxisMap = list[int | None]
MOVED = -1
_SPATIAL = re.compile(r"(?:Pool|Pad|Upsample\D+)(\d)D")
Rule = Callable[[Vertex, int, Shape, Shape], AxisMap | None]  # op, operand, its shape, the result's


def axis_map(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap | None:
    """None if the table does not know the op."""
    if (rule := _RULES.get(op.kind)) is None or (axes := rule(op, index, shape, result)) is None:
        return None
    for axis, source in enumerate(axes):
        if source is not None and source != MOVED and shape[source] != result[axis]:
            axes[axis] = MOVED
    return axes


def keeps_order(op: Vertex, index: int, shape: Shape, result: Shape) -> bool:
    """Whether element e of the result comes from element e of the operand, and from no other."""
    kind = op.kind
    if kind in kinds.RESHAPES:
        return math.prod(shape) == math.prod(result)  # a view as another dtype may differ
    if kind in kinds.ELEMENTWISE or kind == "Slice":
        return shape == result
    if kind == "CopySlices":
        return not any(op.inputs[1:]) and op.read(nodes.in_place_op) in kinds.ELEMENTWISE
    return kind == "AsStrided" and _is_row_major_view(op, result)


def _is_row_major_view(op: Vertex, shape: Shape) -> bool:
    """A strided view keeps the order if it is row-major, and its base is known to be.

    An in-place op after a Linear on three axes leaves one, as does a channels-last global pool.
    """
    base = op
    while base.kind in ("AsStrided", "CopySlices") and (edge := base.inputs[0]):
        base = edge[0]
    is_pooled = base.kind == "Mean" and base.shapes[0][2:] == (1, 1)
    if not (base.kind == "Addmm" or is_pooled) or math.prod(base.shapes[0]) != math.prod(shape):
        return False
    strides = enumerate(op.setting("stride"))
    return all(shape[a] == 1 or stride == math.prod(shape[a + 1 :]) for a, stride in strides)


def carry_forward(layout: Layout, axes: AxisMap, shape: Shape, result: Shape) -> Layout | None:
    """The result's layout from an operand's, or None if the op moves or sums one of its digits."""
    if (places := layout.places(shape)) is None or any(axis not in axes for axis, _ in places):
        return None
    return _moved_to(layout, [(axes.index(axis), width) for axis, width in places], result)


def carry_backward(layout: Layout, axes: AxisMap, shape: Shape, result: Shape) -> Layout | None:
    """The layout of an operand's gradient, or None if the op moves or sums one of the digits."""
    places = [(axes[axis], width) for axis, width in layout.places(result) or ()]
    kept = [(axis, width) for axis, width in places if axis is not None and axis != MOVED]
    return _moved_to(layout, kept, shape) if len(kept) == len(layout.digits) else None


def is_summed(op: Vertex, layout: Layout, axes: AxisMap, shape: Shape, result: Shape) -> bool:
    """Whether the samples share the operand, so that its gradient is a plain sum over them."""
    if not (places := layout.places(result)):
        return False
    if op.kind == "Repeat":  # each sample may hold whole copies: [T, D] repeated to [B·T, D]
        sizes = (1,) * (len(result) - len(shape)) + shape
        return all(width % sizes[axis] == 0 for axis, width in places)
    return all(axes[axis] is None for axis, _ in places)


def _moved_to(layout: Layout, places: list[tuple[int, int]], shape: Shape) -> Layout:
    digits = tuple(
        Digit(digit.size, width * math.prod(shape[axis + 1 :]))
        for digit, (axis, width) in zip(layout.digits, places, strict=True)
    )
    return layout if digits == layout.digits else Layout(digits, layout.owners, layout.has_gaps)


def worked_axes(op: Vertex, ndim: int) -> list[int]:
    """The axes that an op of `kinds.ALONG_AXES` works along: all of them if it names none."""
    axes = op.setting(kinds.ALONG_AXES[op.kind])
    axes = (axes,) if isinstance(axes, int) else axes
    return [axis % max(ndim, 1) for axis in axes] if axes else list(range(ndim))


def _broadcast(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    if (added := len(result) - len(shape)) < 0:  # a loss that was reduced
        return [MOVED] * len(result)
    return [
        None if axis < added or shape[axis - added] == 1 != size else axis - added
        for axis, size in enumerate(result)
    ]


def _permute(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    ndim = len(shape)
    axes: AxisMap = list(range(ndim))
    if op.kind == "Permute":
        return [axis % ndim for axis in op.setting("dims")]
    if op.kind == "T" or not ndim:
        return axes[::-1]
    first, second = op.setting("dim0"), op.setting("dim1")
    axes[first], axes[second] = axes[second], axes[first]
    return axes


def _along_axes(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap | None:
    kind, ndim = op.kind, len(result)
    if kind in ("Max", "Min") and len(op.inputs) > 1:
        return _broadcast(op, index, shape, result)
    if kind in kinds.SCATTERS and index == 0:
        return list(range(ndim))
    if kind.startswith("Index") and op.is_taped and index == len(op.inputs) - 1:  # the index
        along = worked_axes(op, ndim) if kind == "IndexSelect" and shape else []
        return [0 if axis in along else None for axis in range(ndim)]
    if kind == "Gather" and index == 1:
        return list(range(ndim))
    if kind == "Stack":
        (new,) = worked_axes(op, ndim)
        return [MOVED if axis == new else axis - (axis > new) for axis in range(ndim)]
    worked = worked_axes(op, len(shape))
    if len(shape) > ndim:
        return [axis for axis in range(len(shape)) if axis not in worked]
    if len(shape) + (kind == "Unfold") != ndim:
        return None
    return [MOVED if axis in worked or axis == len(shape) else axis for axis in range(ndim)]


def _batch_first(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    if (spatial := _SPATIAL.search(op.kind)) and not index:  # each channel is on its own too
        kept = len(result) - int(spatial[1])
        return [axis if axis < kept else MOVED for axis in range(len(result))]
    has_rows = index == 0 or (op.kind in kinds.ALL_BATCH_FIRST and len(shape) > 1)
    axes: AxisMap = [0 if has_rows and shape else None, *[MOVED] * len(result)]
    if op.kind.startswith("NllLoss2D") and index == 0:  # [N, classes, H, W] to [N, H, W]
        axes[1:3] = 2, 3
    return axes[: len(result)]


def _pad(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    pad, last = op.setting("pad"), len(shape) - 1
    return [MOVED if any(pad[2 * (last - a) : 2 * (last - a) + 2]) else a for a in range(last + 1)]


def _layer_norm(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    rows = len(result) - len(op.setting("normalized_shape"))
    return [MOVED if a >= rows else None if index else a for a in range(len(result))]


def _batch_norm(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap | None:
    if len(result) < 2:  # the statistics
        return None
    # InstanceNorm folds the samples into the channels, and repeats its weights for each.
    return [None, 0, *[None] * (len(result) - 2)] if index else list(range(len(result)))


def _matmul(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    factor = index - (len(op.inputs) == 3)
    if factor < 0:
        return _broadcast(op, index, shape, result)
    if op.kind == "Mv":
        return [None if factor else 0]
    rows = len(result) - 2
    return [*range(rows), *((None, rows + 1) if factor else (rows, None))]


def _linear(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    rows = len(result) - 1
    return [*[None] * rows, 0] if index else [*range(rows), None]


def _bilinear(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap | None:
    """`F.bilinear`: rows [N, i] and [N, j] around a weight [out, i, j]."""
    names = ("expand1", "expand2", "expand3", "sumdim")
    if tuple(map(op.setting, names)) != ((1, 3), (0,), (1, 2), (2, 3)):
        return None
    return [None, 0] if index == 1 else [0, None]


def _distances(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    stacks = _broadcast(op, index, shape[:-2], result[:-2])
    return [*stacks, *((None, len(shape) - 2) if index else (len(shape) - 2, None))]


def _grouped_matmul(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap | None:
    return [None if index else 0, MOVED] if len(result) == 2 else None


def _attention(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap | None:
    if len(result) != 4:
        return None
    if index > 2:  # the bias or mask, [B, heads, queries, keys]
        return [*_broadcast(op, index, shape, result)[:3], MOVED]
    return [0, 1, MOVED if index else 2, MOVED]


def _embedding(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    return [*range(len(shape)), None] if index else [*[None] * (len(result) - 1), 1]


def _bag(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap | None:
    return [None, 1] if index == 0 and len(result) == 2 else None


def _region_pool(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    return [MOVED] * len(result)


def _written(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    """The first operand stays in place, as a tensor that is written to does."""
    return [MOVED if index else axis for axis in range(len(result))]


def index_ranks(node: Node) -> tuple[tuple[int, int] | None, ...]:
    """For each entry of `x[...]`: the axes of x that it takes, and the axes that it gives."""
    return tuple(
        None if each is None else (each.ndim, 1) if is_mask(each) else (1, each.ndim)
        for each in saved.peek(node, "indices")
    )


def is_mask(index: object) -> bool:
    return str(getattr(index, "dtype", "")) in ("torch.bool", "torch.uint8")


def _index(op: Vertex, index: int, shape: Shape, result: Shape) -> AxisMap:
    """The indices' common shape takes their place in the result, or the front if they are apart."""
    ranks = op.read(index_ranks)
    given = [place for place, rank in enumerate(ranks) if rank]
    is_indexed = [bool(rank) for rank in ranks for _ in range(rank[0] if rank else 1)]
    others = [a for a in range(len(shape)) if a >= len(is_indexed) or not is_indexed[a]]
    count = max(rank[1] for rank in ranks if rank)
    start = given[0] if given[-1] - given[0] == len(given) - 1 else 0
    if index == 0:
        return [*others[:start], *[MOVED] * count, *others[start:]]
    middle = result[start : start + count]
    is_index = ranks[given[index - 1]] == (1, len(shape)) and not is_mask(
        op.node.arguments["indices"][given[index - 1]]
    )
    own = _broadcast(op, index, shape, middle) if is_index else [MOVED] * count
    return [*[None] * start, *own, *[None] * (len(result) - start - count)]


_RULES: dict[str, Rule] = {
    **dict.fromkeys((*kinds.ELEMENTWISE, "Repeat"), _broadcast),
    **dict.fromkeys(kinds.PERMUTES, _permute),
    **dict.fromkeys(kinds.ALONG_AXES, _along_axes),
    **dict.fromkeys(kinds.BATCH_FIRST | kinds.ALL_BATCH_FIRST, _batch_first),
    **dict.fromkeys(kinds.LAYER_NORMS, _layer_norm),
    **dict.fromkeys(kinds.BATCH_NORMS, _batch_norm),
    **dict.fromkeys(kinds.MATMULS, _matmul),
    **dict.fromkeys(kinds.DISTANCE_MATRICES, _distances),
    **dict.fromkeys(kinds.ATTENTION, _attention),
    **dict.fromkeys(kinds.REGION_POOLS, _region_pool),
    **dict.fromkeys(("EmbeddingBag", "EmbeddingBagForwardOnly"), _bag),
    **dict.fromkeys(("IndexPut", "IndexPutImpl", "MaskedScatter", "Isin"), _written),
    "ConstantPadNd": _pad,
    "Embedding": _embedding,
    "GroupedMm": _grouped_matmul,
    "Index": _index,
    "Linear": _linear,
    "Trilinear": _bilinear,
}
