"""Carries the samples forward, from the model's inputs, by what each op means."""

import math

import torch

from ndsgd_kernels.clipping._torch.nodes import NESTED
from ndsgd_kernels.clipping.analysis import axes, kinds, nested, probe
from ndsgd_kernels.clipping.analysis.graph import Edge, Graph, Vertex, sources_of
from ndsgd_kernels.clipping.analysis.layout import (
    NOBODY,
    ONLY_SAMPLE,
    Layout,
    agreed,
    from_owners,
    merge,
)
from ndsgd_kernels.clipping.analysis.routing import ROUTES, route

_KEEP_PAIRS = kinds.ELEMENTWISE | kinds.RESHAPES | kinds.PERMUTES | kinds.SOFTMAXES
_KEEP_POSITIONS = kinds.SCANS | kinds.LAYER_NORMS | {"Sort", "NativeGroupNorm"}
_ONE_MAIN_OUTPUT = kinds.KNOWN - kinds.PARTS - {kinds.TIME_SCAN}
_PAIRING = {*kinds.MATMULS, *kinds.DISTANCE_MATRICES}


class Ownership:
    """Which sample each element was computed from, found for the vertices that are asked for.

    Where an op mixes samples but keeps their places, as `x - x.mean(0)` does, row i stays sample
    i's. Where it sums them away, or the data never came from an input, there is no layout.
    """

    def __init__(self, graph: Graph, seeds: dict[Edge, Layout], batch: int) -> None:
        self.batch = batch
        self.may_probe = True
        self.layouts: dict[Vertex, dict[int, Layout]] = {}
        # Operands in which a sample's elements go to that sample's elements of the result only.
        self.followed: dict[Vertex, list[int]] = {}
        self.mixing: set[Vertex] = set()  # samples meet in one element of the result
        self.pairs: set[Vertex] = set()  # one axis has the samples, and another has them again
        self.seeds = seeds
        for (vertex, output), layout in seeds.items():
            self.layouts.setdefault(vertex, {})[output] = layout
        self.fed = set(self.layouts)  # computed from a seed
        for vertex in graph.order:
            if not self.fed.isdisjoint(sources_of(vertex)):
                self.fed.add(vertex)
        self._done: set[Vertex] = set()

    def of(self, vertex: Vertex, output: int) -> Layout | None:
        if vertex not in self._done:
            self._evaluate_through(vertex)
        return self.layouts.get(vertex, {}).get(output)

    def filled(self, vertex: Vertex, output: int) -> Layout | None:
        """The same, with what the model padded a sample's row with counted as that sample's."""
        layout, shape = self.of(vertex, output), vertex.shapes[output]
        if not (layout and layout.has_gaps) or any(each.has_gaps for each in self.seeds.values()):
            return layout
        owners = layout.owner_map(shape)
        for axis in reversed(range(len(shape))):
            if owners.numel() > owners.shape[axis] and (line := agreed(owners, [axis])) is not None:
                owners = line
        return from_owners(owners, shape, self.batch)

    def _evaluate_through(self, last: Vertex) -> None:
        """An op's taped twin is consulted only for what its autograd node leaves open."""
        fed, done = self.fed, self._done
        stack = [(last, 0)] if last in fed else []
        while stack:
            vertex, stage = stack.pop()
            if vertex in done:
                continue
            if stage == 0:
                stack.append((vertex, 1))
                stack += [
                    (edge[0], 0) for edge in self._operands(vertex) if edge and edge[0] in fed
                ]
                continue
            if stage == 1:
                self._evaluate(vertex)
            if vertex.taped:
                found = self.layouts.setdefault(vertex, {})
                known = {n for n, layout in found.items() if not layout.has_gaps}
                twins = {n: e for n, e in vertex.taped.items() if n not in known and e[0] in fed}
                if stage == 1 and twins:
                    stack += [(vertex, 2), *((twin, 0) for twin, _ in twins.values())]
                    continue
                for output, (twin, number) in twins.items():
                    if layout := self.layouts.get(twin, {}).get(number):
                        found[output] = layout
            done.add(vertex)

    def _operands(self, op: Vertex) -> list[Edge | None]:
        """Whose an index is matters only if what it picks from is nobody's, as a table is."""
        if op.is_taped and op.kind in kinds.ROUTING and not op.kind.startswith("EmbeddingBag"):
            values = op.inputs[: 2 if op.kind in kinds.WRITES and len(op.inputs) > 2 else 1]
            if any(edge and edge[0] in self.fed for edge in values):
                return values
        return op.inputs

    def _evaluate(self, op: Vertex) -> None:
        known = self.layouts
        owned = {
            index: layout
            for index, edge in enumerate(self._operands(op))
            if edge and edge[0] in known and (layout := known[edge[0]].get(edge[1]))
        }
        if not owned:
            return
        followed = list(owned)
        if self.batch == 1:
            found = dict.fromkeys(range(len(op.shapes)), ONLY_SAMPLE)
        elif op.kind in kinds.PASS_THROUGH:
            found = owned
        elif NESTED in op.shapes or NESTED in op.operand_shapes:
            found = nested.result_layouts(op, owned, self.batch)
        elif op.kind in kinds.ELEMENTWISE and _are_alike(op, owned):
            found = {0: owned[followed[0]]}
        elif op.kind == "AsStrided" and axes.keeps_order(op, 0, op.input_shape(0), op.shapes[0]):
            found = {0: owned[0]}
        elif op.is_taped and op.kind not in kinds.KNOWN:
            found = probe.taped_layouts(op, owned, self.batch) if self.may_probe else {}
        else:
            found = {}
            for output, shape in enumerate(op.shapes):
                if 0 in shape or (output and not shape and op.shapes[0]):
                    continue
                if output and op.kind in _ONE_MAIN_OUTPUT:  # statistics or indices
                    layout = self._carry(op, *next(iter(owned.items())), output)
                else:
                    layout = self._result(op, output, owned, followed)
                if layout:
                    found[output] = layout
        if op in known:  # a seed stands
            found, followed = found | known[op], []
        known[op], self.followed[op] = found, followed
        keeps_pairs = self.pairs and op.kind in _KEEP_PAIRS
        if keeps_pairs and any(op.source(index)[0] in self.pairs for index in owned):
            self.pairs.add(op)

    def _result(
        self, op: Vertex, output: int, owned: dict[int, Layout], followed: list[int]
    ) -> Layout | None:
        """One output's layout. Operands that it does not follow are taken out of `followed`."""
        result = op.shapes[output]
        carried = {index: self._carry(op, index, each, output) for index, each in owned.items()}
        layouts = [layout for layout in carried.values() if layout]
        agree = all(layouts[0].equals(other) for other in layouts[1:])
        is_written = op.kind in kinds.ROUTING or op.kind == kinds.WRITE_REGION
        if len(layouts) == len(owned) and agree and (layouts[0].digits or not _spreads(op, owned)):
            return layouts[0]
        is_routed = op.kind in ROUTES and (not layouts or is_written or op.kind in kinds.JOINS)
        if is_routed and (routed := route(op, owned, output)):
            if routed.is_mixed:
                self._mix(op, followed, list(owned))
            has_gaps = routed.adds_gaps or any(each.has_gaps for each in owned.values())
            return self._named(from_owners(routed.owners, result, self.batch, has_gaps), owned)
        is_familiar = op.kind in kinds.KNOWN and not (op.kind == "Cat" and None in op.inputs)
        if not (is_familiar or op.is_taped or op.taped) and math.prod(result) > 1:
            followed.clear()  # the backward finds out for itself
            if self.may_probe and (layout := probe.result_layout(op, output, owned, self.batch)):
                return layout
            if not self.may_probe or len(op.shapes) > 1:  # one of several may have no gradient
                return None
        return self._leading(op, output, owned, carried, followed, is_familiar)

    def _leading(
        self,
        op: Vertex,
        output: int,
        owned: dict[int, Layout],
        carried: dict[int, Layout | None],
        followed: list[int],
        is_familiar: bool,
    ) -> Layout | None:
        """The operands disagree, or the op sums over samples: whose, if anyone's, is the result?"""
        result = op.shapes[output]
        layouts = [layout for layout in carried.values() if layout]
        if not layouts or (op.kind in kinds.JOINS and not layouts[0].digits):
            self._mix(op, followed, list(owned))
            keeps = op.kind in _KEEP_POSITIONS or not (is_familiar or op.is_taped or op.taped)
            first = next(iter(owned))
            return owned[first] if keeps and op.input_shape(first) == result else None
        layout: Layout | None = layouts[0]
        if (
            op.kind in _PAIRING
            and len(layouts) > 1
            and _lie_apart(layouts[-2], layouts[-1], result)
        ):
            layout = layouts[-2]  # the rows
            self.pairs.add(op)
        else:
            for other in layouts[1:]:
                layout = layout and merge(layout, other, result, self.batch)
        if layout is None:
            in_order = [each for each in layouts if each.owners is None and each.digits]
            layout = max(in_order, key=lambda each: each.digits[0].stride, default=None)
            if layout and any(_lie_apart(layout, other, result) for other in layouts):
                self.pairs.add(op)
            self.mixing.add(op)
        strays = [i for i, each in carried.items() if not (each and layout and each.equals(layout))]
        if op in self.pairs or not all(carried.values()):
            self.mixing.add(op)
        followed[:] = [index for index in followed if index not in strays]
        return layout

    def _mix(self, op: Vertex, followed: list[int], strays: list[int]) -> None:
        self.mixing.add(op)
        followed[:] = [index for index in followed if index not in strays]

    def _carry(self, op: Vertex, index: int, layout: Layout, output: int) -> Layout | None:
        shape, result = op.input_shape(index), op.shapes[output]
        if not layout.digits or axes.keeps_order(op, index, shape, result):
            return layout
        if (axis_map := axes.axis_map(op, index, shape, result)) is None:
            return None
        if carried := axes.carry_forward(layout, axis_map, shape, result):
            return carried
        if layout.owners is None and layout.places(shape) or op.kind in ROUTES:  # noqa: RUF021
            return None
        # A sample's several rows may be summed, as the two halves of a pair are.
        lost = [axis for axis in range(len(shape)) if axis not in axis_map]
        if (owners := agreed(layout.owner_map(shape), lost)) is None:
            return None
        collapsed = Layout.of_map(owners, shape, layout.has_gaps)
        carried = axes.carry_forward(collapsed, axis_map, shape, result)
        return carried and from_owners(carried.owner_map(result), result, self.batch)

    def _named(self, layout: Layout, owned: dict[int, Layout]) -> Layout | None:
        """The layout with a table that is already in use, if one is equal; None if it is empty."""
        table = layout.owners
        if table is None or not table.is_cpu:
            return layout
        if layout.has_gaps and table.max() == NOBODY:
            return None
        for other in (*owned.values(), *self.seeds.values()):
            if (
                other.owners is not None
                and other.owners.is_cpu
                and torch.equal(other.owners, table)
            ):
                return Layout(layout.digits, other.owners, layout.has_gaps)
        return layout


def _are_alike(op: Vertex, owned: dict[int, Layout]) -> bool:
    first = next(iter(owned.values()))
    return all(
        layout is first and op.operand_shapes[index] == op.shapes[0]
        for index, layout in owned.items()
    )


def _spreads(op: Vertex, owned: dict[int, Layout]) -> bool:
    """Whether one sample's tensor becomes a part of a larger one, which others may fill."""
    if op.kind in kinds.JOINS:
        return len(owned) < len(op.inputs)
    return op.kind in kinds.WRITES and 0 not in owned


def _lie_apart(first: Layout, second: Layout, shape: tuple[int, ...]) -> bool:
    """Whether each varies along an axis that the other does not."""
    a, b = ({axis for axis, _ in each.places(shape) or ()} for each in (first, second))
    return bool(a - b and b - a)
