"""Norms through a weight that is computed from parameters, without per-sample gradients.

Let G be a sample's gradient for the derived weight, [out, k], in any of its forms. Scaling,
normalising and standardising the rows of a parameter each need only two things of G: its squared
norm with the rows scaled, and its rows' inner products with a matrix. Both cost about one product.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ndsgd_kernels.clipping._torch import nodes, saved
from ndsgd_kernels.clipping._torch.nodes import Shape
from ndsgd_kernels.clipping.analysis import axes, kinds
from ndsgd_kernels.clipping.analysis.graph import Edge, Operand, Vertex, is_leaf
from ndsgd_kernels.clipping.analysis.plan import Plan, SharedSubgraph
from ndsgd_kernels.clipping.execution.rules.convolution import Patches
from ndsgd_kernels.clipping.execution.rules.embedding import Lookup, looked_up
from ndsgd_kernels.clipping.execution.sample_grads import Dense, Outer, Ragged, SampleGrads
from ndsgd_kernels.common.precision import accumulator, widest
from ndsgd_kernels.ops.sample_squared_norms import sample_squared_norms

# Elements of per-sample gradient held at once: 16 MB in float32.
CHUNK_ELEMENTS = 1 << 22

# The matrix's own squared norms, and the gradients that go on to a gain of one number a row.
Result = tuple[Tensor, dict[Operand, SampleGrads]]


class Rows:
    """A batch's gradients of a tensor, taken as [out, k] along that tensor's first axis."""

    def __init__(self, piece: SampleGrads, shape: Shape, is_transposed: bool, batch: int) -> None:
        self.batch, self._out = batch, shape[0]
        piece = piece.padded() if isinstance(piece, Ragged) else piece
        if isinstance(piece, Outer):
            if is_transposed != piece.flipped:
                piece = Outer(piece.columns, piece.rows)
            self._piece: SampleGrads = Outer(piece.rows, piece.columns)
        elif isinstance(piece, Patches) and not isinstance(piece.compact(), Patches):
            self._piece = piece.compact()
        else:
            self._piece = piece

    def transposed(self) -> "Rows":
        """The same of a matrix's columns."""
        assert isinstance(self._piece, Outer)
        return Rows(self._piece, (self._piece.columns.size(2),), True, self.batch)

    def squared_norms(self, scales: Tensor) -> Tensor:
        """[B], with row r multiplied by scales[r]; or each element, if `scales` is [out, k]."""
        piece = self._piece
        if isinstance(piece, Outer) and scales.size(1) == 1:
            return Outer(self._scaled(piece.rows, scales, 2), piece.columns).squared_norms()
        if isinstance(piece, Patches) and scales.size(1) == 1:
            return replace(piece, grad=self._scaled(piece.grad, scales, 1)).squared_norms()
        if isinstance(piece, Outer) and piece.rows.size(1) == 1:
            # ‖M ⊙ g aᵀ‖² = (g²)ᵀ M² (a²), on unit vectors so that no square overflows.
            wide = accumulator(piece.rows.dtype)
            g, a = (each[:, 0].to(wide) for each in (piece.rows, piece.columns))
            g_size, a_size = (each.abs().amax(1, keepdim=True).clamp(min=1e-30) for each in (g, a))
            totals = ((a / a_size).square() @ scales.to(wide).square().T) * (g / g_size).square()
            sizes = g_size.to(widest(g.device)) * a_size
            return totals.sum(1) * sizes[:, 0].square()
        return self._by_chunks(scales.numel(), lambda each: sample_squared_norms([each * scales]))

    def dots(self, matrix: Tensor) -> Tensor:
        """[B, out]: each row's inner product with that row of a [out, k] matrix."""
        piece = self._piece
        if isinstance(piece, Outer):
            outputs = piece.columns @ matrix.to(piece.columns.dtype).T
            dots = (outputs * piece.rows).sum(1, dtype=accumulator(outputs.dtype))
        elif isinstance(piece, Patches):
            _, stride, padding, dilation, groups = piece.geometry
            filters = matrix.to(piece.x.dtype).reshape(piece.shape)
            settings = stride, padding, dilation, False, [0] * len(stride), groups
            outputs = torch.convolution(piece.x, filters, None, *settings)
            dots = (outputs * piece.grad).flatten(2).sum(2, dtype=accumulator(outputs.dtype))
        else:
            dots = self._by_chunks(matrix.numel(), lambda each: (each * matrix).sum(2))
        return dots.to(widest(dots.device))

    def _scaled(self, grad: Tensor, scales: Tensor, axis: int) -> Tensor:
        sizes = [-1 if a == axis else 1 for a in range(grad.ndim)]
        return (grad * scales.reshape(sizes)).to(grad.dtype)

    def _by_chunks(self, elements: int, function: Callable[[Tensor], Tensor]) -> Tensor:
        step = max(1, CHUNK_ELEMENTS // elements)
        chunks = (self._piece.dense(slice(i, i + step)) for i in range(0, self.batch, step))
        return torch.cat([function(each.reshape(len(each), self._out, -1)) for each in chunks])


@dataclass(frozen=True)
class Shortcut:
    name: str
    leaf: Vertex  # the matrix
    run: Callable[[SampleGrads], Result]


def find_shortcut(subgraph: SharedSubgraph, plan: Plan) -> Shortcut | None:
    """For a weight with one use, that is one known step away from its parameter."""
    if len(subgraph.operands) > 1 or any(vertex.is_hooked for vertex in subgraph.vertices):
        return None
    ((user, index),) = subgraph.operands
    if user in plan.replayed or not any(use.op is user for use, _ in plan.uses):
        return None
    op, shape, is_transposed = user.source(index)[0], user.input_shape(index), False
    if shortcut := _shared_lookup(op, plan):
        return shortcut
    is_bias = user.kind == "Addmm" and index == 0
    if user.kind not in ("Mm", "Addmm", "Linear", "Convolution") or len(shape) < 2 or is_bias:
        return None
    while op.kind in kinds.RESHAPES or (op.kind == "T" and op.shapes[0] == shape):
        if op.kind == "T":
            shape, is_transposed = shape[::-1], not is_transposed
        op = op.source(0)[0]
    if (step := _STEPS.get(op.kind)) is None or (found := step(op, shape, plan)) is None:
        return None
    name, leaf, run = found
    return Shortcut(name, leaf, lambda piece: run(Rows(piece, shape, is_transposed, plan.batch)))


Step = tuple[str, Vertex, Callable[[Rows], Result]] | None


def _parameter(edge: Edge | None, plan: Plan, uses: int = 1) -> Vertex | None:
    """The parameter that an edge is a cast or a reshape of, if it is used so many times."""
    while edge and plan.trace.uses[edge] == uses:
        if is_leaf(edge[0]):
            return edge[0] if edge[0] in plan.names else None
        if edge[0].kind not in kinds.RESHAPES:
            break
        edge, uses = edge[0].inputs[0], 1
    return None


def _shared_lookup(op: Vertex, plan: Plan) -> Shortcut | None:
    """A table of positions, whose ids are the same for all samples."""
    while op.kind in kinds.RESHAPES:
        op = op.source(0)[0]
    if op.kind != "Embedding" or op.setting("scale_grad_by_freq"):
        return None
    if (leaf := _parameter(op.inputs[0], plan)) is None:
        return None

    def run(piece: SampleGrads) -> Result:
        grad = piece.dense(slice(None))
        ids, padding_idx = looked_up(op, lambda name: saved.peek(op.node, name), grad.device)
        ids = ids.reshape(1, -1).expand(len(grad), -1)
        rows, width = op.input_shape(0)
        lookup = Lookup(ids, grad.reshape(*ids.shape, width), rows, padding_idx, False)
        return lookup.squared_norms(), {}

    return Shortcut("shared ids", leaf, run)


def _operand(op: Vertex, name: str) -> Tensor:
    is_tensor = saved.has(op.node, name)
    value = saved.peek(op.node, name) if is_tensor else nodes.setting(op.node, name)
    return torch.as_tensor(value, device=nodes.output_device(op.node))


def _as_rows(tensor: Tensor, shape: Shape) -> Tensor:
    """[out, 1] for a tensor that has one number for each row of `shape`, else [out, k]."""
    sizes = (1,) * (len(shape) - tensor.ndim) + tuple(tensor.shape)
    is_by_row = math.prod(sizes[1:]) == 1
    return tensor.expand(shape[0], *(sizes if is_by_row else shape)[1:]).reshape(shape[0], -1)


def _to_gain(dots: Tensor, op: Vertex, index: int) -> dict[Operand, SampleGrads]:
    grads = dots if math.prod(op.input_shape(index)) > 1 else dots.sum(1)
    return {(op, index): Dense(grads.to(accumulator(nodes.output_dtype(op.node))))}


def _is_by_row(part: Shape, shape: Shape) -> bool:
    return math.prod(part) == 1 or (len(part) == len(shape) and math.prod(part) == part[0])


def _scaled(op: Vertex, shape: Shape, plan: Plan) -> Step:
    """weight * mask, or weight * gain."""
    sides = [i for i, each in enumerate(op.operand_shapes) if each == op.shapes[0] == shape]
    if len(sides) != 1 or (leaf := _parameter(op.inputs[sides[0]], plan)) is None:
        return None
    other, names = 1 - sides[0], ("self", "other")
    has_gain = any(index == other for index, _, _ in plan.trace.dependence.operands[op])
    if has_gain and not _is_by_row(op.input_shape(other), shape):
        return None

    def run(rows: Rows) -> Result:
        norms = rows.squared_norms(_as_rows(_operand(op, names[other]), shape))
        if not has_gain:
            return norms, {}
        return norms, _to_gain(rows.dots(_operand(op, names[1 - other]).flatten(1)), op, other)

    return "scaled", leaf, run


def _weight_norm(op: Vertex, shape: Shape, plan: Plan) -> Step:
    """gain · v / ‖v‖ by rows: v's gradient loses its part along v, and that part is the gain's."""
    leaf = _parameter(op.inputs[0], plan)
    if leaf is None or op.setting("dim") != 0 or op.shapes[0] != shape:
        return None

    def run(rows: Rows) -> Result:
        v, gain, norms = (
            _operand(op, name).reshape(shape[0], -1) for name in ("v", "g", "result1")
        )
        scales, along = gain / norms, rows.dots(v / norms)
        squares = rows.squared_norms(scales) - (along * scales.T).square().sum(1)
        return squares, _to_gain(along, op, 1) if op.inputs[1] else {}

    return "weight norm", leaf, run


def _normalised(op: Vertex, shape: Shape, plan: Plan) -> Step:
    """w / n(w), with one n for each row or for all: G/n − ⟨G, w⟩/n² · ∇n."""
    if op.shapes[0] != shape or op.operand_shapes[0] != shape or op.setting("rounding_mode"):
        return None
    if not any(op.inputs[1:]):
        return _divided(op, shape, plan)
    divisor, output = op.source(1)
    if divisor.kind == "Expand":
        divisor, output = divisor.source(0)
    behind = plan.trace.dependence.behind(divisor) if divisor in plan.trace.shared else []
    leaves, part = list(filter(is_leaf, behind)), divisor.shapes[output]
    axis = int(len(shape) == 2 and part == (1, shape[1]) != (1, 1))  # 1 for an n for each column
    if leaves != [op.source(0)[0]] or not (axis or _is_by_row(part, shape)):
        return None
    if math.prod(part) > 1 and not all(_keeps_axis(vertex, axis) for vertex in behind):
        return None

    norms = [vertex for vertex in behind if vertex.kind not in ("ClampMin", kinds.LEAF)]
    is_euclidean = [(v.kind, v.setting("ord")) for v in norms] == [("LinalgVectorNorm", 2)]

    def as_rows(tensor: Tensor) -> Tensor:
        return tensor.expand(shape).movedim(axis, 0).flatten(1)

    def run(rows: Rows) -> Result:
        rows = rows.transposed() if axis else rows
        weight, sizes = as_rows(_operand(op, "self")), as_rows(_operand(op, "other"))[:, :1]
        ones = torch.ones(part, dtype=nodes.output_dtype(divisor.node), device=weight.device)
        with nodes.without_hooks([leaves[0].leaf]), saved.revisiting([v.node for v in behind]):
            root = [GradientEdge(divisor.node, output)]
            (slope,) = torch.autograd.grad(root, [leaves[0].leaf], [ones], retain_graph=True)
        slope = as_rows(slope)
        dots, lengths = rows.dots(weight), _row_dots(slope, slope)
        factors = dots / sizes.T.square()
        # The slope of a Euclidean norm lies along the row, which spares a second product.
        ratios = _row_dots(slope, weight) / _row_dots(weight, weight).clamp(min=1e-30)
        along = (dots * ratios if is_euclidean else rows.dots(slope)) / sizes.T
        if math.prod(part) == 1:
            factors, along, lengths = factors.sum(1)[:, None], along.sum(1)[:, None], lengths.sum()
        return rows.squared_norms(1 / sizes) + (factors * (factors * lengths - 2 * along)).sum(
            1
        ), {}

    return "normalised", leaves[0], run


def _row_dots(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vecdot(first, second).to(widest(first.device))


def _divided(op: Vertex, shape: Shape, plan: Plan) -> Step:
    if (leaf := _parameter(op.inputs[0], plan)) is None:
        return None

    def run(rows: Rows) -> Result:
        return rows.squared_norms(1 / _as_rows(_operand(op, "other"), shape)), {}

    return "scaled", leaf, run


def _keeps_axis(op: Vertex, axis: int) -> bool:
    """Whether index r of this axis of the result comes from index r of each operand's."""
    result = op.shapes[0]
    return all(
        shape is None
        or (shape == result and axes.keeps_order(op, index, shape, result))
        or (axes.axis_map(op, index, shape, result) or [])[axis : axis + 1] == [axis]
        for index, shape in enumerate(op.operand_shapes)
    )


def _standardised(op: Vertex, shape: Shape, plan: Plan) -> Step:
    """BatchNorm over each row, as in NFNet: the gradient loses its mean and its part along x̂."""
    count = math.prod(shape[1:])
    if op.shapes[0] != (1, shape[0], count) or not op.setting("training") or op.inputs[2]:
        return None
    if (leaf := _parameter(op.inputs[0], plan)) is None:
        return None

    def run(rows: Rows) -> Result:
        mean, rstd = (_operand(op, name)[:, None] for name in ("result1", "result2"))
        standard, gain = (_operand(op, "input")[0] - mean) * rstd, saved.peek(op.node, "weight")
        scales = rstd if gain is None else rstd * gain[:, None]
        along, sums = rows.dots(standard), rows.dots(torch.ones_like(standard))
        lost = sums.square() + along.square() * (2 - standard.square().mean(1))
        squares = rows.squared_norms(scales) - (lost * scales.T.square()).sum(1) / count
        return squares, _to_gain(along, op, 1) if op.inputs[1] else {}

    return "standardised", leaf, run


_STEPS: dict[str, Callable[[Vertex, Shape, Plan], Step]] = {
    "Mul": _scaled,
    "Div": _normalised,
    "WeightNormInterface": _weight_norm,
    "NativeBatchNorm": _standardised,
}
