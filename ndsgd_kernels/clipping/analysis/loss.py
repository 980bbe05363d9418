"""The loss's own arithmetic, from the root down to the boundary where the samples are told apart.

The boundary lies at the model's outputs or, where the model computes its loss, at the last op with
a parameter. A sample's gradient is what flows through its own elements of the boundary.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.analysis.dependence import Dependence
from ndsgd_kernels.clipping.analysis.graph import Edge, Operand, Vertex
from ndsgd_kernels.clipping.analysis.layout import Layout
from ndsgd_kernels.clipping.analysis.ownership import Ownership

_LINEAR = kinds.SUMS | kinds.RESHAPES | kinds.PASS_THROUGH | {"Sum", "Mean", "Neg"}
_TOTALS = {"Sum", "Mean", "Norm", "LinalgVectorNorm", "NllLoss", "NllLoss2D", *kinds.LOSSES}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


class Unowned(Exception):
    """The loss rests on a tensor that no sample owns, and a parameter lies behind it."""

    def __init__(self, vertex: Vertex) -> None:
        self.vertex = vertex


@dataclass(slots=True)
class BoundaryEdge:
    """Input `index` of an op of the loss, whose gradient is split among the samples by `layout`."""

    op: Vertex
    index: int
    layout: Layout


class LossSubgraph:
    def __init__(self, dependence: Dependence, ownership: Ownership, outputs: set[Edge]) -> None:
        self.vertices: list[Vertex] = []
        self.boundary: list[BoundaryEdge] = []
        self.penalties: list[Operand] = []  # inputs that are made from parameters alone
        # A temperature on a matrix of pairs stays inside the loss; sample i has row i of it.
        self.scales: dict[Vertex, list[int]] = {}
        self.arrivals: dict[Vertex, list[tuple[Vertex, int, int]]] = defaultdict(list)
        self._dependence, self._ownership, self._outputs = dependence, ownership, outputs
        self._nonlinear: set[Vertex] = set()  # their gradient depends on the data

    def start(self, root: Vertex) -> list[BoundaryEdge]:
        return self._go_through(root, self._weights(root))

    def visit(self, vertex: Vertex, has_other_users: bool) -> list[BoundaryEdge]:
        """Take in a vertex that the loss reaches, or end there. Returns the new boundary edges."""
        arrivals, ownership = self.arrivals[vertex], self._ownership
        outputs = sorted({output for _, _, output in arrivals})
        weights = self._weights(vertex)
        must_end = bool(weights) or has_other_users or vertex.kind in kinds.BATCH_NORMS
        is_scalar = math.prod(vertex.shapes[0]) == 1
        is_output = not is_scalar and any((vertex, each) in self._outputs for each in outputs)
        if not (must_end or is_output):
            return self._extend(vertex, {})
        layouts = {output: ownership.filled(vertex, output) for output in outputs}
        if vertex in ownership.pairs and not has_other_users and self._are_scales(vertex, weights):
            if weights:
                self.scales[vertex] = weights
            return self._extend(vertex, {})
        if not all(layouts.values()):
            if has_other_users:
                raise Unowned(vertex)
            return self._go_through(vertex, weights)
        edges = [BoundaryEdge(op, i, layout) for op, i, n in arrivals if (layout := layouts[n])]
        self.boundary += edges
        return edges

    def _go_through(self, op: Vertex, weights: list[int]) -> list[BoundaryEdge]:
        """Take in an op whose result no sample owns, such as the mean over the batch."""
        paired = {index: layout for index in weights if (layout := self._beside(op, index))}
        for index in weights:
            if index not in paired and op.source(index)[0] not in self._dependence.with_data:
                raise Unowned(op)
        return self._extend(op, paired)

    def _beside(self, op: Vertex, index: int) -> Layout | None:
        """`mse_loss(a, b)` pairs the elements off, so a's samples are b's too."""
        if op.kind in kinds.ELEMENTWISE:
            for each in (op, *(twin for twin, _ in op.taped.values())):
                for edge, shape in zip(each.inputs, each.operand_shapes, strict=True):
                    is_alike = shape == op.input_shape(index)
                    if edge and is_alike and (layout := self._ownership.of(*edge)):
                        return layout
        return None

    def _extend(self, op: Vertex, ends: dict[int, Layout]) -> list[BoundaryEdge]:
        self.vertices.append(op)
        is_scalar = math.prod(op.shapes[0]) == 1
        is_scaled = op.kind in ("Mul", "Div") and is_scalar and None in op.inputs
        is_linear = op not in self._nonlinear and (is_scaled or op.kind in _LINEAR)
        for index, source, output in self._dependence.operands[op]:
            if index in ends or index in self.scales.get(op, ()) or 0 in source.shapes[output]:
                continue
            if source not in self._dependence.with_data:
                self.penalties.append((op, index))
                continue
            self.arrivals[source].append((op, index, output))
            if not is_linear:
                self._nonlinear.add(source)
        edges = [BoundaryEdge(op, index, layout) for index, layout in ends.items()]
        self.boundary += edges
        return edges

    def _weights(self, op: Vertex) -> list[int]:
        """The operands that do not come from the samples, and are not a penalty that is added."""
        is_sum = op.kind in kinds.SUMS and op not in self._nonlinear
        return [
            index
            for index, source, output in self._dependence.operands[op]
            if source not in self._ownership.fed
            and 0 not in source.shapes[output]
            and not (is_sum and self._is_term(op, source, output))
        ]

    def _is_term(self, total: Vertex, source: Vertex, output: int) -> bool:
        """Whether a scalar that is added is a term of its own, and not a part of each sample's.

        In `(losses + weight.norm()).mean()` it is. In `(errors + log_sigma).mean()`, where nothing
        behind it is summed, it is the samples'.
        """
        if math.prod(source.shapes[output]) != 1:
            return False
        if math.prod(total.shapes[0]) == 1 and (
            self._ownership.batch > 1 or _follows_a_mean(total)
        ):
            return True
        behind = self._dependence.behind(source)
        return any(each.kind in _TOTALS or math.prod(each.shapes[0]) > 1 for each in behind)

    def _are_scales(self, op: Vertex, weights: list[int]) -> bool:
        sizes = (math.prod(op.input_shape(index)) for index in weights)
        return not weights or (op.kind in _ARITHMETIC and all(size == 1 for size in sizes))


def _follows_a_mean(op: Vertex) -> bool:
    """With one sample, its loss has as few elements as the batch's: the op before it tells."""
    while op.kind in _ARITHMETIC or op.kind == "Neg":
        op = next(edge[0] for edge in op.inputs if edge)
    return op.kind in _TOTALS and not op.shapes[0]
