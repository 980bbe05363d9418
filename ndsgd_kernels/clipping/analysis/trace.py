"""One walk from the loss to the parameters, which splits the graph in three.

- The loss subgraph is the loss's own arithmetic.
- Below its boundary, each element's gradient is due to one sample, and a layout says which.
- Where the samples' gradients are summed, at a weight or a broadcast, the rest is shared.
"""

import functools
from collections import Counter, defaultdict

from ndsgd_kernels.clipping._torch import saved
from ndsgd_kernels.clipping._torch.nodes import NESTED
from ndsgd_kernels.clipping.analysis import axes, kinds, probe, separation
from ndsgd_kernels.clipping.analysis.dependence import Dependence, Operands
from ndsgd_kernels.clipping.analysis.graph import Edge, Graph, Vertex, is_leaf
from ndsgd_kernels.clipping.analysis.layout import Layout, merge
from ndsgd_kernels.clipping.analysis.loss import LossSubgraph
from ndsgd_kernels.clipping.analysis.ownership import Ownership

_SELECTIONS = kinds.PARTS | {"Index", "IndexSelect", "Gather", "MaskedSelect"}
_LOOKUPS = ("Index", "IndexSelect")


class Trace:
    def __init__(
        self,
        graph: Graph,
        dependence: Dependence,
        ownership: Ownership,
        outputs: set[Edge],
        defers_checks: bool,
    ) -> None:
        self.dependence, self.ownership, self.batch = dependence, ownership, ownership.batch
        self.loss = LossSubgraph(dependence, ownership, outputs)
        self.layouts: dict[Vertex, dict[int, Layout]] = {}  # of each output's gradient
        self.summed: dict[Vertex, list[int]] = {}  # inputs over which a known op sums the samples
        self.shared: set[Vertex] = set()
        self.uses: Counter[Edge] = Counter()
        self.is_coupled = False  # batch statistics pass gradient between samples
        self.mixed: list[Vertex] = []  # computed from the samples, which meet in its gradient
        # That would recompute a checkpointed region, so they wait until the backward does.
        self.deferred_checks: list[separation.Check] = []
        self._defers_checks = defers_checks

        for edge in self.loss.start(graph.root):
            self._arrive(*edge.op.source(edge.index), edge.layout)
        for vertex in reversed(dependence.operands):
            if vertex in self.loss.arrivals:
                has_other_users = vertex in self.layouts or vertex in self.shared
                for edge in self.loss.visit(vertex, has_other_users):
                    self._arrive(*edge.op.source(edge.index), edge.layout)
            if vertex in self.shared:
                self._share(vertex)
            elif vertex in self.layouts:
                self._descend(vertex)
            elif scales := self.loss.scales.get(vertex):
                self.layouts[vertex], self.summed[vertex] = ownership.layouts[vertex], scales
                for index in scales:
                    self._arrive(*vertex.source(index), None)

    def _descend(self, op: Vertex) -> None:
        layouts, operands = self.layouts[op], self.dependence.operands[op]
        found = self._input_layouts(op, layouts, operands)
        for index, source, output in operands:
            if index in found:
                self._arrive(source, output, found[index])
        if op.kind == kinds.SYNC_BATCH_NORM:  # whatever this rank's batch, so that all ranks agree
            self.is_coupled = True
        elif op.kind in kinds.BATCH_NORMS and found.get(0) and self.batch > 1:
            places = layouts[0].places(op.shapes[0])
            is_across = not places or any(axis != 1 for axis, _ in places)
            self.is_coupled |= is_across and bool(op.setting("training"))

    def _input_layouts(
        self, op: Vertex, layouts: dict[int, Layout], operands: Operands
    ) -> dict[int, Layout | None]:
        """None for an input that the samples share. One that gets no gradient is left out."""
        if op.kind in kinds.PASS_THROUGH:
            return dict(layouts)
        ownership, found = self.ownership, dict[int, Layout | None]()
        forward = ownership.layouts.get(op, {})
        is_as_forward = all(self._fits(op, n, each, forward.get(n)) for n, each in layouts.items())
        followed = ownership.followed.get(op, ()) if is_as_forward else ()
        is_filled = not any(each.has_gaps for each in layouts.values())
        unknown = []
        for index, source, output in operands:
            own = ownership.layouts[source].get(output) if source in ownership.layouts else None
            is_followed = index in followed and not (own and own.has_gaps and is_filled)
            if is_followed or (
                own and is_as_forward and self._is_separated(op, index, layouts, own)
            ):
                found[index] = own
            elif not self._look_up(op, index, layouts, found):
                unknown.append(index)
        wanted = [index for index in unknown if op.source(index)[0] in self.dependence.with_data]
        found |= {index: None for index in unknown if index not in wanted}
        if wanted and op.kind in kinds.ATTENTION | kinds.BATCH_NORMS or NESTED in op.shapes:  # noqa: RUF021
            found |= dict.fromkeys(wanted)
        elif wanted:
            owners = probe.gradient_owners(op, layouts, wanted, self.batch)
            has_gaps = any(layout.has_gaps for layout in layouts.values())
            for index, each in owners.items():
                found[index] = probe.gradient_layout(op, each, self.batch, has_gaps)
        return found

    def _fits(self, op: Vertex, output: int, gradient: Layout, forward: Layout | None) -> bool:
        """Whether a gradient is laid out as the output is, but for gaps that a later sum filled."""
        if forward is None or not forward.has_gaps:
            return forward is not None and gradient.equals(forward)
        return merge(gradient, forward, op.shapes[output], self.batch) is gradient

    def _look_up(
        self, op: Vertex, index: int, layouts: dict[int, Layout], found: dict[int, Layout | None]
    ) -> bool:
        """Fill in an input's layout from the table of axes, if that settles it."""
        source, shape = op.source(index)[0], op.input_shape(index)
        has_data = source in self.dependence.with_data
        first, *others = layouts.values()
        if not first.digits and all(map(first.equals, others)):  # all of it is one sample's
            if has_data and self.batch > 1 and op.kind in _SELECTIONS and op.shapes[0] != NESTED:
                return False  # the input of x[i] holds other samples too
            stays = has_data and (op.shapes[0] != NESTED or shape == NESTED)
            return self._found(op, index, first if stays else None, found)
        results = []
        for output, layout in layouts.items():
            result = op.shapes[output]
            if not layout.digits:
                return False
            if axes.keeps_order(op, index, shape, result):
                results.append(layout)
                continue
            if (axis_map := axes.axis_map(op, index, shape, result)) is None:
                return False
            if op.kind in _LOOKUPS and not has_data:  # rows of a table, whichever they are
                axis_map = [None if axis == axes.MOVED else axis for axis in axis_map]
            if len(layouts) == 1 and axes.is_summed(op, layout, axis_map, shape, result):
                return self._found(op, index, None, found)
            if (carried := axes.carry_backward(layout, axis_map, shape, result)) is None:
                return False
            results.append(carried)
        merged: Layout | None = results[0]
        for other in results[1:]:
            merged = merged and merge(merged, other, shape, self.batch)
        found[index] = merged
        return True

    def _found(
        self, op: Vertex, index: int, layout: Layout | None, found: dict[int, Layout | None]
    ) -> bool:
        found[index] = layout
        if layout is None:
            self.summed.setdefault(op, []).append(index)
        return True

    def _is_separated(
        self, op: Vertex, index: int, layouts: dict[int, Layout], own: Layout
    ) -> bool:
        if list(layouts) != [0] or not own.digits or not layouts[0].digits:
            return False
        if (check := separation.check_for(op, index, layouts[0], own, self._users)) is None:
            return False
        holder, mixes = check
        op.evidence.is_complete = False
        if self._defers_checks and saved.is_checkpointed(holder.node):
            self.deferred_checks.append(check)
            return True
        return not mixes()

    @functools.cached_property
    def _users(self) -> dict[Vertex, list[Vertex]]:
        users = defaultdict(list)
        for op, operands in self.dependence.operands.items():
            for _, source, _ in operands:
                users[source].append(op)
        return users

    def _arrive(self, vertex: Vertex, output: int, layout: Layout | None) -> None:
        if 0 in vertex.shapes[output]:
            return
        self.uses[vertex, output] += 1
        if layout is not None and not is_leaf(vertex):
            layouts = self.layouts.setdefault(vertex, {})
            if output in layouts and layouts[output] is not layout:
                layout = merge(layouts[output], layout, vertex.shapes[output], self.batch)
            if layout is not None:
                layouts[output] = layout
                return
        if vertex in self.ownership.fed and vertex not in self.shared:
            self.mixed.append(vertex)
        self.shared.add(vertex)

    def _share(self, vertex: Vertex) -> None:
        self.layouts.pop(vertex, None)
        for _, source, output in self.dependence.operands[vertex]:
            self._arrive(source, output, None)
