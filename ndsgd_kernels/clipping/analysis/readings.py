"""Settles which elements of the inputs are which sample, and refuses where that stays open.

A reading puts the samples on some inputs. A declaration or a ragged input states it; otherwise the
samples lie along axis 0, or `batch_dim`, of the first input. A size can rule a reading out, but
never chooses one: where the graph makes better sense of another, the step is refused.
"""

from dataclasses import dataclass

import torch

from ndsgd_kernels.clipping.analysis import kinds, refusals, verdicts
from ndsgd_kernels.clipping.analysis.aliases import aliased_layers
from ndsgd_kernels.clipping.analysis.dependence import Dependence
from ndsgd_kernels.clipping.analysis.graph import Edge, Graph, Vertex
from ndsgd_kernels.clipping.analysis.layout import ONLY_SAMPLE, Layout
from ndsgd_kernels.clipping.analysis.loss import Unowned
from ndsgd_kernels.clipping.analysis.ownership import Ownership
from ndsgd_kernels.clipping.analysis.samples import CallInputs, Samples, Source
from ndsgd_kernels.clipping.analysis.trace import Trace

# Class labels of 0, 1, 2, … in order are taken for a contrastive loss's from this many on.
FEWEST_MATCHED_ROWS = 5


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
        if isinstance(as_samples, Unowned) or not verdicts.has_every_sample(as_samples):
            return None
        if not (rows := self._length(listed[0])):
            return as_samples
        views = [each for each in listed if self._length(each) == rows]
        as_views = self._trace(self._along(views, 0, rows))
        if isinstance(as_views, Unowned) or any(e.layout.has_gaps for e in as_views.loss.boundary):
            return as_samples
        if rows == 1 and (len(views) < len(listed) or len(listed) == 1):
            return as_samples
        clean = [trace for trace in (as_samples, as_views) if verdicts.is_clean(trace)]
        # Tensors of one row could be views of a single sample, unless the model joins them.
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
        if not isinstance(paired, Trace) or verdicts.model_mixes(paired):
            return None
        if batch == 1:
            return paired
        diagonals = verdicts.picks_the_diagonal(paired)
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
        if isinstance(outcome, Trace) and not (
            verdicts.model_mixes(outcome) or verdicts.steps_through(outcome)
        ):
            return
        rival = self._trace(self._along([first], 1, columns))
        is_evident = columns > 1 or isinstance(outcome, Unowned) or verdicts.steps_through(outcome)
        if (
            isinstance(rival, Trace)
            and rival.loss.boundary
            and is_evident
            and not verdicts.model_mixes(rival)
        ):
            raise refusals.time_first(self._name)

    def _check_other_inputs(
        self, outcome: Trace | Unowned, first: Source, others: list[Source]
    ) -> None:
        """The first input may be one that the samples share: class prompts, or a scale."""
        axis = self._samples.axis
        is_clean = bool(others) and isinstance(outcome, Trace) and verdicts.is_clean(outcome)
        leads = is_clean and isinstance(outcome, Trace) and verdicts.leads(outcome, axis)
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
            if not (
                isinstance(rival, Trace)
                and verdicts.has_every_sample(rival)
                and verdicts.is_clean(rival)
            ):
                continue
            # Of two readings that keep the samples apart, the outputs' axes may bear one out.
            if not is_clean or verdicts.leads(rival, axis):
                raise refusals.other_input(self._name, first.name, other.name)

    def _with_aliases(self, reading: Reading) -> Reading | None:
        seeds = aliased_layers(self._graph, self._dependence, self._samples, reading.seeds)
        return Reading(reading.batch, reading.seeds | seeds) if seeds else None


def _rows(edge: Edge, axis: int) -> Layout:
    shape = edge[0].shapes[edge[1]]
    return Layout.along(shape, axis) if shape[axis] > 1 else ONLY_SAMPLE
