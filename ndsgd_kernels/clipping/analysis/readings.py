"""Settles which elements of the inputs are which sample, and refuses where that stays open.

A reading puts the samples on some inputs. A declaration or a ragged input states it; otherwise the
samples lie along axis 0, or `batch_dim`, of the first input. A size can rule a reading out, but
never chooses one: where the graph makes better sense of another, the step is refused.
"""

import math
from dataclasses import dataclass

import torch

from ndsgd_kernels.clipping._torch import saved
from ndsgd_kernels.clipping.analysis import axes, kinds, refusals
from ndsgd_kernels.clipping.analysis.dependence import Dependence
from ndsgd_kernels.clipping.analysis.graph import Edge, Graph, Vertex, is_leaf
from ndsgd_kernels.clipping.analysis.layout import ONLY_SAMPLE, Layout
from ndsgd_kernels.clipping.analysis.loss import Unowned
from ndsgd_kernels.clipping.analysis.ownership import Ownership
from ndsgd_kernels.clipping.analysis.routing import step_sizes
from ndsgd_kernels.clipping.analysis.samples import CallInputs, Samples, Source
from ndsgd_kernels.clipping.analysis.trace import Trace
from ndsgd_kernels.clipping.recording.inputs import memory_of

# Class labels of 0, 1, 2, … in order are taken for a contrastive loss's from this many on.
FEWEST_MATCHED_ROWS = 5

_DATA_OPERANDS = {kind: names[0] for kind, names in kinds.MATMULS.items()} | {
    "Embedding": "indices",
    "Convolution": "input",
    "NativeLayerNorm": "input",
}


@dataclass(frozen=True)
class Reading:
    batch: int
    seeds: dict[Edge, Layout]


class Reader:
    def __init__(
        self, graph: Graph, dependence: Dependence, samples: Samples, defers_checks: bool
    ) -> None:
        self._graph, self._dependence, self._samples = graph, dependence, samples
        self._defers_checks = defers_checks
        self._outputs = {(graph.vertices[place], output) for place, output in samples.outputs}
        self._outputs |= {source.edge(graph) for source in samples.declared}
        self._name = dependence.parameter_behind(
            next(op for op in dependence.operands if op in dependence.with_data)
        )

    def settle(self) -> Trace | None:
        """The trace of the one reading that stands, or None if the batch is empty."""
        samples = self._samples
        if samples.declared or samples.declared_count is not None:
            return self._from_declarations()
        if len(samples.calls) != 1:
            raise refusals.calls(self._name, len(samples.calls))
        (call,) = samples.calls
        if (first := self._first(call)) is None:
            raise refusals.no_batch_axis(self._name)
        if first.count is not None:
            stated = [each for each in call.sources if each.count == first.count]
            return self._required(self._along(stated, 0, first.count))
        if call.listed and samples.batch_dim is None and (trace := self._from_list(call)):
            return trace
        if bags := self._bags(first):
            return self._required(bags)
        return self._from_first_input(call, first)

    def _first(self, call: CallInputs) -> Source | None:
        """The first input that has the batch axis and goes through a layer."""
        batches = [each for each in call.sources if self._length(each) is not None]
        used = self._dependence.before_layers() if len(batches) > 1 else ()
        layered = [each for each in batches if each.edge(self._graph)[0] in used]
        return next(iter(layered or batches), None)

    def _length(self, source: Source, axis: int | None = None) -> int | None:
        return source.length(self._graph, self._samples.axis if axis is None else axis)

    def _along(self, sources: list[Source], axis: int, batch: int) -> Reading:
        graph = self._graph
        layouts = {each.edge(graph): each.layout(graph, axis, batch) for each in sources if batch}
        return Reading(batch, layouts)

    def _trace(self, reading: Reading) -> Trace | Unowned:
        ownership = Ownership(self._graph, reading.seeds, reading.batch)
        try:
            return Trace(
                self._graph, self._dependence, ownership, self._outputs, self._defers_checks
            )
        except Unowned as failure:
            return failure.with_traceback(None)

    def _required(self, *readings: Reading) -> Trace | None:
        """The first of these that works, each also with the layers that read an input's memory."""
        if not readings[0].batch:
            return None
        failures = []
        for reading in readings:
            outcome = self._trace(reading)
            if isinstance(outcome, Unowned) and (wider := self._with_aliases(reading)):
                outcome = self._trace(wider)
            if isinstance(outcome, Trace):
                return outcome
            failures.append((outcome.vertex, reading))
        raise self._refusal(*failures[0])

    def _refusal(self, vertex: Vertex, reading: Reading) -> Exception:
        ownership = Ownership(self._graph, reading.seeds, reading.batch)
        return refusals.unowned(vertex, self._dependence, ownership, bool(self._samples.declared))

    def _from_declarations(self) -> Trace | None:
        samples, axis = self._samples, self._samples.axis
        lengths = [self._length(each) or 0 for each in samples.declared]
        batch = max(lengths) if samples.declared_count is None else samples.declared_count
        for source, length in zip(samples.declared, lengths, strict=True):
            if length > batch or (length < batch and source.owners is None):
                raise refusals.declarations_differ(length, batch)
        stated = self._along(list(samples.declared), axis, batch).seeds
        fed = Ownership(self._graph, stated, batch).fed
        has_owners = any(each.owners is not None for each in samples.declared)
        if batch and has_owners and fed.isdisjoint(self._dependence.operands):
            aliased = self._with_aliases(Reading(batch, stated))
            if aliased is None:
                raise refusals.owners_unused(self._name)
            return self._required(aliased)
        # A call that got nothing declared is about the same samples, as a second view is.
        needed: dict[Edge, Layout] = {}
        optional: dict[Edge, Layout] = {}
        for call in samples.calls:
            is_fed = any(each.edge(self._graph)[0] in fed for each in call.sources)
            seeds = self._same_samples(call, batch, must_fit=not is_fed and bool(samples.declared))
            (optional if is_fed else needed).update(seeds)
        readings = [Reading(batch, needed | stated), Reading(batch, optional | needed | stated)]
        if not samples.declared and batch:  # a count alone is about the outputs, failing the inputs
            fitting = [e for e in self._outputs if e[0].shapes[e[1]][axis : axis + 1] == (batch,)]
            rows = {edge: _rows(edge, axis) for edge in fitting}
            readings.append(Reading(batch, rows))
        return self._required(*readings)

    def _same_samples(self, call: CallInputs, batch: int, must_fit: bool) -> dict[Edge, Layout]:
        first, axis = self._first(call), self._samples.axis
        if must_fit and first is not None and self._length(first) != batch:
            raise refusals.rows_differ(self._name, self._length(first) or 0, batch)
        if call.listed == batch and not self._samples.declared:
            return self._elements(call).seeds
        fitting = [each for each in call.sources if self._length(each) == batch]
        return self._along(fitting[:1], axis, batch).seeds

    def _elements(self, call: CallInputs) -> Reading:
        edges = [each.edge(self._graph) for each in call.sources[: call.listed]]
        if len(edges) == 1:
            return Reading(1, {edges[0]: ONLY_SAMPLE})
        return Reading(len(edges), {e: Layout((), torch.tensor(i)) for i, e in enumerate(edges)})

    def _from_list(self, call: CallInputs) -> Trace | None:
        """A list holds the samples, as images of unequal size do, or several views of them."""
        listed = list(call.sources[: call.listed])
        if len({len(each.shape(self._graph)) for each in listed}) > 1:
            return None
        as_samples = self._trace(self._elements(call))
        if isinstance(as_samples, Unowned) or not _has_every_sample(as_samples):
            return None
        if not (rows := self._length(listed[0])):
            return as_samples
        views = [each for each in listed if self._length(each) == rows]
        as_views = self._trace(self._along(views, 0, rows))
        if isinstance(as_views, Unowned) or any(e.layout.has_gaps for e in as_views.loss.boundary):
            return as_samples
        if rows == 1 and (len(views) < len(listed) or len(listed) == 1):
            return as_samples
        clean = [trace for trace in (as_samples, as_views) if _is_clean(trace)]
        # One row each would be a batch of one view by view, but for a list that was joined.
        is_joined = all(edge.layout.digits for edge in as_samples.loss.boundary)
        if len(clean) == 1 or (clean and rows == 1 and is_joined):
            return clean[0]
        raise refusals.list_has_two_readings(self._name, len(listed), rows)

    def _bags(self, first: Source) -> Reading | None:
        """EmbeddingBag's flat ids are split among the samples by its offsets."""
        if len(first.shape(self._graph)) != 1:
            return None
        for op in self._graph.vertices:
            if op.is_taped and op.kind.startswith("EmbeddingBag"):
                ids = op.inputs[-2]
                while ids and ids[0].kind in kinds.RESHAPES:
                    ids = ids[0].inputs[0]
                if ids == first.edge(self._graph):
                    return Reading(op.shapes[0][0], {(op, 0): _rows((op, 0), 0)})
        return None

    def _from_first_input(self, call: CallInputs, first: Source) -> Trace | None:
        axis, batch = self._samples.axis, self._length(first) or 0
        if not batch:
            return None
        reading = self._along([first], axis, batch)
        outcome = self._trace(reading)
        is_unseen = self._dependence.observed.isdisjoint(self._dependence.operands)
        if is_unseen and (wider := self._with_aliases(reading)):  # as through TorchScript
            outcome = self._trace(wider)
        others = [each for each in call.sources if each is not first and self._length(each)]
        if paired := self._as_pairs(outcome, first, others, batch):
            return paired
        self._check_columns(outcome, first)
        self._check_other_inputs(outcome, first, others)
        if isinstance(outcome, Unowned):
            raise self._refusal(outcome.vertex, reading)
        return outcome

    def _as_pairs(
        self, outcome: Trace | Unowned, first: Source, others: list[Source], batch: int
    ) -> Trace | None:
        """A second tower's rows are the same samples, like captions, or shared, like prompts."""
        if isinstance(outcome, Unowned):
            loose = {outcome.vertex}
        else:
            loose = (outcome.shared & self._dependence.observed) - outcome.ownership.fed
        if not loose:
            return None
        axis = self._samples.axis
        seconds = [
            each
            for each in others
            if self._length(each) == batch
            and loose & Ownership(self._graph, self._along([each], axis, batch).seeds, batch).fed
        ]
        paired = self._trace(self._along([first, *seconds], axis, batch)) if seconds else None
        if not isinstance(paired, Trace) or _model_mixes(paired):
            return None
        if batch == 1:
            return paired
        diagonals = _picks_the_diagonal(paired)
        if diagonals and all(diagonals) and (len(diagonals) > 1 or batch >= FEWEST_MATCHED_ROWS):
            return paired
        if diagonals and not any(diagonals):
            return None
        name = self._dependence.parameter_behind(next(iter(loose)))
        raise refusals.second_input_has_two_readings(name, first.name, seconds[0].name)

    def _check_columns(self, outcome: Trace | Unowned, first: Source) -> None:
        """A model that mixes the rows of its input, but not the columns, takes time first."""
        if self._samples.batch_dim is not None or not (columns := self._length(first, 1)):
            return
        if isinstance(outcome, Trace) and not (_model_mixes(outcome) or _steps_through(outcome)):
            return
        rival = self._trace(self._along([first], 1, columns))
        is_evident = columns > 1 or isinstance(outcome, Unowned) or _steps_through(outcome)
        if (
            isinstance(rival, Trace)
            and rival.loss.boundary
            and is_evident
            and not _model_mixes(rival)
        ):
            raise refusals.time_first(self._name)

    def _check_other_inputs(
        self, outcome: Trace | Unowned, first: Source, others: list[Source]
    ) -> None:
        """The first input may be one that the samples share: class prompts, or a scale."""
        axis = self._samples.axis
        is_clean = bool(others) and isinstance(outcome, Trace) and _is_clean(outcome)
        leads = is_clean and isinstance(outcome, Trace) and _leads(outcome, axis)
        if not others or leads:
            return
        used = self._dependence.before_layers()
        for other in others:
            length = self._length(other) or 0
            if (length == 1 and not is_clean) or other.edge(self._graph)[0] not in used:
                continue
            # What the samples share lacks their axis, or has one row.
            has_more_axes = len(other.shape(self._graph)) > len(first.shape(self._graph))
            if is_clean and self._length(first) != 1 and not has_more_axes:
                continue
            rival = self._trace(self._along([other], axis, length))
            if not (isinstance(rival, Trace) and _has_every_sample(rival) and _is_clean(rival)):
                continue
            # Of two readings that keep the samples apart, the outputs' axes may bear one out.
            if not is_clean or _leads(rival, axis):
                raise refusals.other_input(self._name, first.name, other.name)

    def _with_aliases(self, reading: Reading) -> Reading | None:
        """Adds the first layers that the tape did not see, but that saved a seeded input itself."""
        given = {
            source.memory[0]: (source, layout)
            for source in self._samples.sources
            if isinstance(source.memory, tuple)
            and (layout := reading.seeds.get(source.edge(self._graph)))
        }
        seeds = {}
        for op in self._dependence.operands:
            name = _DATA_OPERANDS.get(op.kind)
            if name is None or op in self._dependence.observed:
                continue
            index = {"Embedding": 1, "Addmm": 1, "Baddbmm": 1}.get(op.kind, 0)
            if any(op.inputs[index : index + 1]) or (data := saved.peek(op.node, name)) is None:
                continue
            memory = memory_of(data)
            source, layout = given.get(memory[0] if isinstance(memory, tuple) else 0, (None, None))
            if not (source and layout and _is_whole(data, source)):
                continue
            shape, result = tuple(data.shape), op.shapes[0]
            axis_map = axes.axis_map(op, index, shape, result) or []
            if carried := axes.carry_forward(layout, axis_map, shape, result):
                seeds[op, 0] = carried
        self._graph.evidence.is_complete &= not seeds
        return Reading(reading.batch, reading.seeds | seeds) if seeds else None


def check_penalties(graph: Graph, samples: Samples, trace: Trace) -> None:
    """`(centre - x).square()` looks like a penalty, if x reached it without the tape's knowing."""
    inputs = {_squeezed(source.shape(graph)) for source in samples.sources} - {()}
    dependence = trace.dependence
    terms = [op.source(index)[0] for op, index in trace.loss.penalties]
    for op in {vertex for term in terms for vertex in dependence.behind(term)} if inputs else ():
        if inputs.isdisjoint(map(_squeezed, dependence.stranger_shapes(op))):
            continue
        leaves = [vertex for vertex in dependence.behind(op) if is_leaf(vertex)]
        # A layer's weight is never set against a batch element by element, unless that is one row.
        if not trace.shared.issuperset(leaves) or (trace.batch == 1 and op.shapes[0][:1] == (1,)):
            raise refusals.penalty_or_data(dependence.names[leaves[0]])


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _rows(edge: Edge, axis: int) -> Layout:
    shape = edge[0].shapes[edge[1]]
    return Layout.along(shape, axis) if shape[axis] > 1 else ONLY_SAMPLE


def _is_whole(data: torch.Tensor, source: Source) -> bool:
    """Whether a tensor that starts where an input does has the same elements in the same order."""
    _, shape, strides, _ = source.memory  # type: ignore[misc]
    is_row_major = torch.empty_strided(shape, strides, device="meta").is_contiguous()  # type: ignore[has-type]
    same = (data.shape, data.stride()) == (shape, strides)  # type: ignore[has-type]
    return same or (is_row_major and data.is_contiguous() and data.numel() == math.prod(shape))  # type: ignore[has-type]


def _mixing(trace: Trace) -> set[Vertex]:
    """Where samples meet, among the ops that have been looked at, other than in a total."""
    return {op for op in trace.ownership.mixing if math.prod(op.shapes[0]) > 1}


def _model_mixes(trace: Trace) -> bool:
    twins = (twin for op in trace.loss.vertices for twin, _ in op.taped.values())
    return bool(trace.mixed or _mixing(trace).difference(trace.loss.vertices, twins))


def _is_clean(trace: Trace) -> bool:
    """Whether the samples stay apart in the model, and in the loss until its terms are added."""
    trace.ownership.may_probe = False
    for op in trace.loss.vertices:
        if math.prod(op.shapes[0]) > 1:
            trace.ownership.of(op, 0)
    return not (trace.mixed or _mixing(trace))


def _steps_through(trace: Trace) -> bool:
    """Whether a recurrent layer takes the only sample for one time step of a larger batch."""
    scans = (op for op in trace.layouts if op.kind == kinds.TIME_SCAN and trace.batch == 1)
    return any(len(sizes := op.read(step_sizes)) == 1 and sizes[0] > 1 for op in scans)


def _leads(trace: Trace, axis: int) -> bool:
    """Whether the samples are the outermost index of that axis, everywhere on the boundary."""
    for edge in trace.loss.boundary:
        shape, layout = edge.op.input_shape(edge.index), edge.layout
        if layout.owners is None and layout.digits:
            is_outermost = trace.batch * layout.digits[0].stride == math.prod(shape[axis:])
            if not is_outermost or shape[axis : axis + 1] == (1,):
                return False
        elif trace.batch == 1 and shape[axis : axis + 1] not in ((), (1,)):
            return False
    return True


def _has_every_sample(trace: Trace) -> bool:
    maps = (edge.layout.owner_map(edge.op.input_shape(edge.index)) for edge in trace.loss.boundary)
    present = {owner for each in maps for owner in each.unique().tolist()}
    return present >= set(range(trace.batch))


def _picks_the_diagonal(trace: Trace) -> list[bool]:
    """For each cross-entropy on a matrix of pairs, whether row i's label is i."""
    _is_clean(trace)
    losses = (op for op in trace.loss.vertices if op.kind == "NllLoss")
    targets = [op.values("target") for op in losses if op.source(0)[0] in trace.ownership.pairs]
    return [torch.equal(each, torch.arange(len(each), device=each.device)) for each in targets]
