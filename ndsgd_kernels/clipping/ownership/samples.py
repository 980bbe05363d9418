"""Settles what the samples of a backward pass are, where shapes allow more than one reading."""

from collections.abc import Collection
from dataclasses import replace

import torch

from ndsgd_kernels.clipping.batch import Batch
from ndsgd_kernels.clipping.errors import ClippingError, no_samples, outside_forward
from ndsgd_kernels.clipping.graph import Vertex
from ndsgd_kernels.clipping.ownership import kinds
from ndsgd_kernels.clipping.ownership.head import Cut, Hypothesis
from ndsgd_kernels.clipping.ownership.lineage import Lineage
from ndsgd_kernels.clipping.ownership.trace import Trace

MOST_READINGS = 16

_FIRST_OPERANDS = {kind: names[0] for kind, names in kinds.MATMULS.items()} | {
    "Embedding": "indices",
    "Convolution": "input",
    "NativeLayerNorm": "input",
}


def find_batch(lineage: Lineage, declared: Batch | None) -> Batch:
    """The batch that the graph was computed from."""
    if declared is not None:
        return declared
    batches = [call.batch for call in lineage.calls]
    if len(batches) == 1 and batches[0] is not None:
        return batches[0]
    name = lineage.parameter_behind(next(v for v, data in lineage.has_data.items() if data))
    if not batches:
        raise outside_forward(name)
    if len(batches) == 1:
        raise ClippingError(
            f"the model got no tensor with a batch axis, so the samples of {name} are unknown. "
            "Call clipper.declare_batch(size) before this backward"
        )
    raise ClippingError(
        f"{name} is used by {len(batches)} forward passes in one backward. If they saw different "
        "samples, concatenate the batches, or give loss_scale and run a backward for each. If "
        "they saw the same samples, call clipper.declare_batch(x) before this backward"
    )


def trace_samples(lineage: Lineage, root: Vertex, batch: Batch, declared: bool) -> Trace:
    """The trace that the evidence supports: no mixing, a whole axis, and the input's own values."""
    outputs = frozenset().union(*(call.outputs for call in lineage.calls))
    hypothesis = Hypothesis(batch.size, batch.axis, outputs, declared)
    trace = Trace(lineage, root, hypothesis)
    readings = 1 << trace.head.choices
    if trace.mixed:
        others = (replace(hypothesis, flips=n) for n in range(1, min(readings, MOST_READINGS)))
        attempts = (_attempt(lineage, root, other) for other in others)
        trace = next((each for each in attempts if each and _keeps_apart(each)), trace)
    elif trace.head.has_close_call:
        other = replace(hypothesis, flips=readings - 1, probing=trace.routed)
        trace = _likelier(trace, _attempt(lineage, root, other), batch)
    if trace.mixed and batch.is_assumed:
        _check_other_axis(trace, root, batch)
    if any(cut.is_guess for cut in trace.head.cuts):
        _check_guesses(trace, batch)
    return trace


def _attempt(lineage: Lineage, root: Vertex, hypothesis: Hypothesis) -> Trace | None:
    try:
        return Trace(lineage, root, hypothesis)
    except ClippingError:
        return None


def _keeps_apart(trace: Trace) -> bool:
    """Whether no samples mix, and no layer on data is shared by all, as in a matrix of pairs."""
    layers = (vertex for vertex in trace.shared if vertex.kind in kinds.LAYERS)
    return not (trace.mixed or any(map(trace.lineage.has_data.get, layers)))


def _likelier(first: Trace, second: Trace | None, batch: Batch) -> Trace:
    if second is None or second.mixed:
        return first
    for evidence in (_has_whole_axis, lambda trace: _matches_input(trace, trace.layouts, batch)):
        if (verdict := evidence(first)) != evidence(second):
            return first if verdict else second
    return first


def _check_other_axis(trace: Trace, root: Vertex, batch: Batch) -> None:
    """A model that mixes the rows of its input, but not the columns, probably takes time first."""
    if columns := next(iter(batch.shapes[0][1:]), 0):
        rival = _attempt(trace.lineage, root, replace(trace.hypothesis, batch=columns, axis=1))
        if rival is not None and _is_convincing(rival):
            raise ClippingError(
                f"the model mixes the rows of its input on the way to "
                f"{_parameter_behind(trace, trace.head.cuts[0])}, but not the columns. Pass "
                "batch_dim=1 if the samples lie along axis 1, or batch_dim=0 to clip each "
                "sample's gradient through the mixing"
            )


def _check_guesses(trace: Trace, batch: Batch) -> None:
    """A size that equals the batch's by chance must not pass for the batch."""
    branches = _branches(trace)
    other_sizes = {shape[batch.axis] for shape in batch.shapes} - {batch.size}
    for cuts, vertices in branches:
        guesses = [cut for cut in cuts if cut.is_guess]
        if not guesses:
            continue
        if batch.size == 1:  # every reading fits, unless the rows follow another input
            rows = {size for cut in guesses for size in cut.vertex.input_shape(cut.index)[:1]}
            fits = rows.isdisjoint(other_sizes)
        else:
            fits = _is_convincing(trace)
        is_tied_to_batch = (
            len(branches) == 1
            or trace.hypothesis.declared
            or len(guesses) < len(cuts)
            or not trace.head.paired.isdisjoint(vertices)
        )
        if not (fits and is_tied_to_batch) and not (
            (fits or batch.size > 1) and _matches_input(trace, vertices, batch)
        ):
            raise no_samples(_parameter_behind(trace, guesses[0]), batch.size)


def _branches(trace: Trace) -> list[tuple[list[Cut], set[Vertex]]]:
    """The cuts and the per-sample vertices behind them, in sets that have none in common."""
    branches: list[tuple[list[Cut], set[Vertex]]] = []
    for cut in trace.head.cuts:
        cuts, vertices = [cut], set[Vertex]()
        stack = [cut.vertex.source(cut.index)[0]]
        while stack:
            vertex = stack.pop()
            if met := next((each for each in branches if vertex in each[1]), None):
                branches.remove(met)
                cuts, vertices = cuts + met[0], vertices | met[1]
            elif vertex in trace.layouts and vertex not in vertices:
                vertices.add(vertex)
                stack += [source for _, source, _ in trace.lineage.operands(vertex)]
        branches.append((cuts, vertices))
    return branches


def _is_convincing(trace: Trace) -> bool:
    return not (trace.mixed or trace.routed) and _has_whole_axis(trace)


def _has_whole_axis(trace: Trace) -> bool:
    """Whether somewhere an axis is the batch and nothing else."""
    views = [cut for cut in trace.head.cuts if cut.vertex.kind in kinds.RESHAPES]
    places = [(cut.vertex.shapes[0], cut.layout) for cut in views]
    places += ((v.shapes[nr], x) for v, each in trace.layouts.items() for nr, x in each.items())
    return any(
        (place := layout.locate(shape)) and shape[place[0]] == layout.slots
        for shape, layout in places
        if layout.owners is None
    )


def _matches_input(trace: Trace, vertices: Collection[Vertex], batch: Batch) -> bool:
    """Whether a first layer reads, in each sample's rows, that sample of one of the inputs."""
    inputs = [tensor for reference in batch.inputs if (tensor := reference()) is not None]
    inputs = [tensor for tensor in inputs if tensor.shape[batch.axis] == batch.size]
    for vertex in vertices:
        name, layout = _FIRST_OPERANDS.get(vertex.kind), trace.layouts[vertex].get(0)
        place = layout and layout.locate(vertex.shapes[0])
        if not (name and layout and place and vertex in trace.summed):
            continue
        if any(trace.lineage.has_data[source] for _, source, _ in trace.lineage.operands(vertex)):
            continue
        operand, axis = vertex.saved(name), slice(place[0], place[0] + 1)
        if operand is None or list(operand.shape[axis]) != vertex.shapes[0][axis]:
            continue
        read = _sums(layout.by_sample(operand.to_dense(), *place, batch.size))
        candidates = (each for each in inputs if each.numel() == operand.numel())
        given = (_sums(each.to_dense().movedim(batch.axis, 0)) for each in candidates)
        if any(torch.allclose(read, sums.to(read.device)) for sums in given):
            return True
    return False


def _sums(samples: torch.Tensor) -> torch.Tensor:
    return samples.reshape(len(samples), -1).sum(1, dtype=torch.float64)


def _parameter_behind(trace: Trace, cut: Cut) -> str:
    return trace.lineage.parameter_behind(cut.vertex.source(cut.index)[0])
