"""The loss's own arithmetic, from the root down to the *cuts*, where samples are first told apart.

A cut is an output of the model or, where the model computes its loss, the last op with a parameter.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from ndsgd_kernels.clipping.errors import no_samples, outside_forward
from ndsgd_kernels.clipping.graph import Shape, Vertex
from ndsgd_kernels.clipping.ownership import kinds
from ndsgd_kernels.clipping.ownership.layout import Layout, regular
from ndsgd_kernels.clipping.ownership.lineage import Lineage

_LINEAR = kinds.SUMS | kinds.RESHAPES | kinds.PASS_THROUGH | {"Sum", "Mean", "Neg"}


@dataclass(frozen=True)
class Hypothesis:
    """How the samples lie in the model's outputs."""

    batch: int
    axis: int
    outputs: frozenset[tuple[int, int]]  # sequence number and output of each returned tensor
    declared: bool = False  # the user vouches for work done outside the model's forward
    flips: int = 0  # bit n: take the other reading of the nth shape that has two
    probing: bool = True


@dataclass(slots=True)
class Cut:
    """Input `index` of a head vertex, whose gradient is split among the samples by `layout`."""

    vertex: Vertex
    index: int
    layout: Layout
    is_guess: bool  # read from a shape that is not an output with the batch on the expected axis


class Head:
    def __init__(self, lineage: Lineage, root: Vertex, hypothesis: Hypothesis) -> None:
        self.cuts: list[Cut] = []
        self.penalties: list[tuple[Vertex, int]] = []  # inputs made from parameters alone
        self.choices = 0  # shapes with two readings
        self.has_close_call = False  # neither reading of one is its last axis, the features'
        self.reaches: dict[Vertex, list[tuple[Vertex, int, int]]] = defaultdict(list)
        self.paired: set[Vertex] = set()  # combined with the model's results, element by element

        self._lineage, self._hypothesis = lineage, hypothesis
        self._nonlinear: set[Vertex] = set()  # their gradient depends on the data
        if self._uses_parameter(root):
            raise no_samples(lineage.parameter_behind(root), hypothesis.batch)
        self._extend(root)

    def visit(self, vertex: Vertex, layouts: dict[int, Layout], is_shared: bool) -> list[Cut]:
        """Take in a vertex that the head reaches, or end there. `layouts` are its other users'."""
        arrivals = self.reaches[vertex]
        outputs = sorted({nr for _, _, nr in arrivals})
        known = {nr: self._known_layout(vertex, nr, layouts.get(nr)) for nr in outputs}
        is_layer = self._uses_parameter(vertex) or vertex.kind in kinds.BATCH_NORMS
        if not (any(known.values()) or layouts or is_shared or is_layer):
            self._extend(vertex)
            return []
        found = {nr: known[nr] or self._guess_layout(vertex, nr, is_shared) for nr in outputs}
        cuts = [Cut(user, index, found[nr], known[nr] is None) for user, index, nr in arrivals]
        self.cuts += cuts
        return cuts

    def _extend(self, vertex: Vertex) -> None:
        is_scalar = math.prod(vertex.shapes[0]) == 1
        scales = vertex.kind in ("Mul", "Div") and is_scalar and None in vertex.inputs
        linear = vertex not in self._nonlinear and (scales or vertex.kind in _LINEAR)
        by_element = vertex.kind in kinds.ELEMENTWISE and bool(vertex.shapes[0])
        pairs = (
            by_element or vertex.kind in kinds.DISTANCES
        ) and vertex in self._lineage.after_call
        for index, source, nr in self._lineage.operands(vertex):
            if not self._lineage.has_data[source]:
                self.penalties.append((vertex, index))
                continue
            self.reaches[source].append((vertex, index, nr))
            if not linear:
                self._nonlinear.add(source)
            if source not in self._lineage.after_call and (pairs or vertex in self.paired):
                self.paired.add(source)

    def _uses_parameter(self, vertex: Vertex) -> bool:
        """Whether a vertex that the head reaches gives a parameter a gradient that has data."""
        adds = vertex.kind in kinds.SUMS and vertex not in self._nonlinear
        for _, source, nr in self._lineage.operands(vertex):
            is_bias = source.leaf is not None and self._hypothesis.batch == 1
            is_penalty = adds and math.prod(source.shapes[nr]) == 1 and not is_bias
            if not (self._lineage.has_data[source] or is_penalty):
                return True
        return False

    def _known_layout(self, vertex: Vertex, nr: int, other: Layout | None) -> Layout | None:
        shape, hypothesis = vertex.shapes[nr], self._hypothesis
        is_output = (vertex.node._sequence_nr(), nr) in hypothesis.outputs
        if is_output and shape[hypothesis.axis : hypothesis.axis + 1] == [hypothesis.batch]:
            return self._read(shape)
        layout = other and regular(other, shape, hypothesis.batch)
        return layout if layout and layout.owners is None else None

    def _guess_layout(self, vertex: Vertex, nr: int, is_shared: bool) -> Layout:
        lineage = self._lineage
        if not (self._hypothesis.declared or vertex in lineage.after_call or vertex in self.paired):
            raise outside_forward(lineage.parameter_behind(vertex))
        layout = None if is_shared else self._read(vertex.shapes[nr])
        if layout is None:
            raise no_samples(lineage.parameter_behind(vertex), self._hypothesis.batch)
        return layout

    def _read(self, shape: Shape) -> Layout | None:
        """The samples as a whole axis, else folded into the first."""
        batch, expected = self._hypothesis.batch, self._hypothesis.axis
        if batch == 1:
            return Layout(1, math.prod(shape))
        axes = sorted((a for a, size in enumerate(shape) if size == batch), key=expected.__ne__)
        whole = [Layout.along(shape, axis) for axis in axes]
        last = [whole.pop()] if axes[-1:] == [len(shape) - 1] != [expected] else []
        first = next((axis for axis, size in enumerate(shape) if size != 1), None)
        if not whole and first is not None and shape[first] % batch == 0:
            runs = [math.prod(shape) // batch, math.prod(shape[first + 1 :])]
            whole = [Layout(batch, run) for run in dict.fromkeys(runs[:: -1 if expected else 1])]
        self.has_close_call |= len(whole) > 1
        readings = whole + last
        if len(readings) < 2:
            return readings[0] if readings else None
        self.choices += 1
        return readings[self._hypothesis.flips >> (self.choices - 1) & 1]
