"""One walk from the loss to the parameters, which splits the graph in three.

- The *head* is the loss's own arithmetic.
- Below it each element's gradient is due to one sample, and a layout says which.
- Where the samples' gradients are summed, at a weight or a broadcast, the rest is *shared*.
"""

import math
from collections import Counter

from ndsgd_kernels.clipping.graph import Edge, Shape, Vertex
from ndsgd_kernels.clipping.ownership import kinds
from ndsgd_kernels.clipping.ownership.flow import flow
from ndsgd_kernels.clipping.ownership.head import Head, Hypothesis
from ndsgd_kernels.clipping.ownership.layout import Layout, merge, regular
from ndsgd_kernels.clipping.ownership.lineage import Lineage
from ndsgd_kernels.clipping.ownership.probe import probe

_SELECTIONS = kinds.PARTS | {"Index", "IndexSelect", "Gather", "MaskedSelect"}


class Trace:
    def __init__(self, lineage: Lineage, root: Vertex, hypothesis: Hypothesis) -> None:
        self.lineage = lineage
        self.hypothesis = hypothesis
        self.head = Head(lineage, root, hypothesis)
        self.layouts: dict[Vertex, dict[int, Layout]] = {}
        self.summed: dict[Vertex, list[int]] = {}  # inputs over which a known op sums the samples
        self.shared: set[Vertex] = set()
        self.uses: Counter[Edge] = Counter()
        self.coupled = False  # batch statistics pass gradient between samples
        self.mixed = False  # samples meet in the gradient of something computed from data
        self.routed = False  # some rows are out of order

        for vertex in reversed(lineage.has_data):
            if vertex in self.head.reaches:
                cuts = self.head.visit(vertex, self.layouts.get(vertex, {}), vertex in self.shared)
                for cut in cuts:
                    self._arrive(*cut.vertex.source(cut.index), cut.layout)
            if vertex in self.shared:
                self._share(vertex)
            elif vertex in self.layouts:
                self._descend(vertex)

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


def _merge(first: Layout | None, second: Layout | None, shape: Shape) -> Layout | None:
    return merge(first, second, shape) if first and second else None
