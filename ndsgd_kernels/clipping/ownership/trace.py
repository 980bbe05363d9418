"""One walk from the loss to the parameters, which splits the graph in three.

- The *head* is the loss's own arithmetic. It ends at the *cuts*: the model's outputs or, where
  the model computes its loss, the last ops that use a parameter.
- Below the cuts each element's gradient is due to one sample, and a layout says which.
- Where the samples' gradients are summed, at a weight or a broadcast, the rest is *shared*.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.graph import Edge, Shape, Vertex
from ndsgd_kernels.clipping.ownership import kinds
from ndsgd_kernels.clipping.ownership.flow import flow
from ndsgd_kernels.clipping.ownership.layout import Layout, merge, regular
from ndsgd_kernels.clipping.ownership.lineage import Lineage
from ndsgd_kernels.clipping.ownership.probe import probe

_LINEAR = kinds.SUMS | kinds.RESHAPES | kinds.PASS_THROUGH | {"Sum", "Mean", "Neg"}
_SELECTIONS = kinds.PARTS | {"Index", "IndexSelect", "Gather", "MaskedSelect"}


@dataclass(frozen=True)
class Hypothesis:
    """How the samples lie in the model's outputs."""

    batch: int
    axis: int
    outputs: frozenset[tuple[int, int]]  # sequence number and output of each returned tensor
    declared: bool = False  # the user vouches for work done outside the model's forward
    second_choice: bool = False  # for a shape that can be read in two ways
    probing: bool = True


@dataclass(slots=True)
class Cut:
    """Input `index` of a head vertex, whose gradient is split among the samples by `layout`."""

    vertex: Vertex
    index: int
    layout: Layout


class Trace:
    def __init__(self, lineage: Lineage, root: Vertex, hypothesis: Hypothesis) -> None:
        self.lineage = lineage
        self.hypothesis = hypothesis
        self.cuts: list[Cut] = []
        self.penalties: list[tuple[Vertex, int]] = []  # head inputs made from parameters alone
        self.layouts: dict[Vertex, dict[int, Layout]] = {}
        self.summed: dict[Vertex, list[int]] = {}  # inputs over which a known op sums the samples
        self.shared: set[Vertex] = set()
        self.uses: Counter[Edge] = Counter()
        self.coupled = False  # batch statistics pass gradient between samples
        self.mixed = False  # samples meet in the gradient of something computed from data
        self.routed = False  # some rows are out of order
        self.ambiguous = False  # a cut's shape could be read in two ways
        self.guessed = False  # a cut is not an output with the batch on the expected axis

        self._from_head: dict[Vertex, list[tuple[Vertex, int, int]]] = defaultdict(list)
        self._nonlinear: set[Vertex] = set()  # head vertices whose gradient depends on the data
        if self._uses_parameter(root):
            raise self._no_samples(root)
        self._extend_head(root)
        for vertex in reversed(lineage.has_data):
            if vertex in self._from_head:
                self._end_head(vertex)
            if vertex in self.shared:
                self._share(vertex)
            elif vertex in self.layouts:
                self._descend(vertex)

    def _extend_head(self, vertex: Vertex) -> None:
        scales = vertex.kind in ("Mul", "Div") and not vertex.shapes[0] and None in vertex.inputs
        linear = vertex not in self._nonlinear and (scales or vertex.kind in _LINEAR)
        for index, source, nr in self.lineage.operands(vertex):
            if not self.lineage.has_data[source]:
                self.penalties.append((vertex, index))
                continue
            self._from_head[source].append((vertex, index, nr))
            if not linear:
                self._nonlinear.add(source)

    def _uses_parameter(self, vertex: Vertex) -> bool:
        """Whether a vertex that the head reaches gives a parameter a gradient that has data."""
        adds = vertex.kind in kinds.SUMS and vertex not in self._nonlinear
        return any(
            not (self.lineage.has_data[source] or (adds and math.prod(source.shapes[nr]) == 1))
            for _, source, nr in self.lineage.operands(vertex)
        )

    def _end_head(self, vertex: Vertex) -> None:
        arrivals = self._from_head[vertex]
        found = {nr: self._known_layout(vertex, nr) for nr in {nr for _, _, nr in arrivals}}
        inside = any(found.values()) or vertex in self.layouts or vertex in self.shared
        if not (inside or self._uses_parameter(vertex) or vertex.kind in kinds.BATCH_NORMS):
            self._extend_head(vertex)
            return
        for consumer, index, nr in arrivals:
            layout = found[nr] or self._guess_layout(vertex, nr)
            self.cuts.append(Cut(consumer, index, layout))
            self._arrive(vertex, nr, layout)

    def _known_layout(self, vertex: Vertex, nr: int) -> Layout | None:
        if (vertex.node._sequence_nr(), nr) in self.hypothesis.outputs:
            shape, (batch, axis) = vertex.shapes[nr], (self.hypothesis.batch, self.hypothesis.axis)
            if shape[axis : axis + 1] == [batch]:
                return self._choose(shape)
        layout = self.layouts.get(vertex, {}).get(nr)
        if layout is not None:
            layout = regular(layout, vertex.shapes[nr], self.hypothesis.batch)
        return layout if layout is not None and layout.owners is None else None

    def _guess_layout(self, vertex: Vertex, nr: int) -> Layout:
        if not (self.hypothesis.declared or vertex in self.lineage.after_call):
            raise outside_forward(self.lineage.parameter_behind(vertex))
        self.guessed = True
        layout = None if vertex in self.shared else self._choose(vertex.shapes[nr])
        if layout is None:
            raise self._no_samples(vertex)
        return layout

    def _choose(self, shape: Shape) -> Layout | None:
        batch, expected = self.hypothesis.batch, self.hypothesis.axis
        if batch == 1:
            return Layout(1, math.prod(shape))
        # The last axis holds features, unless it is the only one with the batch's size.
        axes = [axis for axis, size in enumerate(shape) if size == batch]
        axes = [axis for axis in axes if axis == expected or axis < len(shape) - 1]
        choices = [Layout.along(shape, axis) for axis in sorted(axes, key=lambda a: a != expected)]
        folded = next((axis for axis, size in enumerate(shape) if size != 1), None)
        if not choices and folded is not None and shape[folded] % batch == 0:
            choices = [Layout(batch, math.prod(shape) // batch)]
            choices.insert(expected == 0, Layout(batch, math.prod(shape[folded + 1 :])))
        self.ambiguous |= len(choices) > 1
        return choices[self.hypothesis.second_choice and len(choices) > 1] if choices else None

    def _descend(self, vertex: Vertex) -> None:
        layouts = self.layouts[vertex]
        for nr, layout in layouts.items():
            if layout.owners is not None:
                layouts[nr] = regular(layout, vertex.shapes[nr], self.hypothesis.batch)
                self.routed |= layouts[nr].owners is not None
        operands = self.lineage.operands(vertex)
        found = self._input_layouts(vertex, layouts, operands)
        for index, source, nr in operands:
            if index in found:
                self._arrive(source, nr, found[index])
        if vertex.kind in kinds.BATCH_NORMS and operands[0][0] == 0 and found.get(0):
            place = layouts[0].locate(vertex.shapes[0])
            across = place is not None and place[0] == 0 and self.hypothesis.batch > 1
            self.coupled |= across and vertex.setting("training")

    def _input_layouts(
        self, vertex: Vertex, layouts: dict[int, Layout], operands: list[tuple[int, Vertex, int]]
    ) -> dict[int, Layout | None]:
        has_data = self.lineage.has_data
        if vertex.kind in kinds.PASS_THROUGH:
            return dict(layouts)
        first, *others = layouts.values()
        alone = first.slots == 1 and all(o.slots == 1 and o.owners is first.owners for o in others)
        # The input of x[i] holds other samples too.
        if alone and (self.hypothesis.batch == 1 or vertex.kind not in _SELECTIONS):
            self.summed[vertex] = [index for index, source, _ in operands if not has_data[source]]
            return {
                index: Layout(1, math.prod(source.shapes[nr]), first.owners)
                if has_data[source]
                else None
                for index, source, nr in operands
            }
        flows = [f for nr, x in layouts.items() if x.slots > 1 and (f := flow(vertex, nr, x))]
        found: dict[int, Layout | None] = {}
        if len(flows) == len(layouts):
            known = flows[0]
            for index, source, nr in operands:
                found[index] = known[index]
                for other in flows[1:]:
                    found[index] = _merge(found[index], other[index], source.shapes[nr])
            if summed := [index for index in found if known[index] is None]:
                self.summed[vertex] = summed
            return found
        wanted = [index for index, source, _ in operands if has_data[source]]
        if wanted and self.hypothesis.probing:
            found = probe(vertex, layouts, wanted, self.hypothesis.batch)
        else:
            found = dict.fromkeys(wanted)
        self.mixed |= None in found.values()
        return found | {index: None for index, source, _ in operands if not has_data[source]}

    def _arrive(self, vertex: Vertex, nr: int, layout: Layout | None) -> None:
        if 0 in vertex.shapes[nr]:
            return
        self.uses[vertex, nr] += 1
        if layout is not None and vertex.leaf is None:
            layouts = self.layouts.setdefault(vertex, {})
            merged = merge(layouts[nr], layout, vertex.shapes[nr]) if nr in layouts else layout
            if merged is not None:
                layouts[nr] = merged
                return
        self.shared.add(vertex)

    def _share(self, vertex: Vertex) -> None:
        if self.layouts.pop(vertex, None):
            self.mixed |= self.lineage.has_data[vertex]
        for _, source, nr in self.lineage.operands(vertex):
            self._arrive(source, nr, None)

    def _no_samples(self, vertex: Vertex) -> ClippingError:
        return no_samples(self.lineage.parameter_behind(vertex), self.hypothesis.batch)


def _merge(first: Layout | None, second: Layout | None, shape: Shape) -> Layout | None:
    return merge(first, second, shape) if first and second else None


def outside_forward(name: str) -> ClippingError:
    return ClippingError(
        f"{name} met data outside a call of the attached model, so its samples are unknown. Call "
        "the model itself, or call clipper.declare_batch(x) before this backward"
    )


def no_samples(name: str, batch: int) -> ClippingError:
    return ClippingError(
        f"cannot tell which part of the gradient of {name} is due to which of the {batch} samples. "
        "Compute the loss from an output that has one row per sample; or, if the batch is not "
        "axis 0 of the first input, pass batch_dim or call clipper.declare_batch; or list the "
        "parameter in exclude"
    )
