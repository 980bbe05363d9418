"""Settles what the samples of a backward pass are, where shapes allow more than one reading."""

from dataclasses import replace

import torch

from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.forward import Batch
from ndsgd_kernels.clipping.graph import Vertex
from ndsgd_kernels.clipping.ownership import kinds
from ndsgd_kernels.clipping.ownership.lineage import Lineage
from ndsgd_kernels.clipping.ownership.trace import Hypothesis, Trace, no_samples, outside_forward


def find_batch(lineage: Lineage, declared: Batch | None) -> Batch:
    """The batch that the graph was computed from."""
    if declared is not None:
        return declared
    batches = [call.batch for call in lineage.calls]
    if len(batches) == 1 and batches[0] is not None:
        return batches[0]
    sources = [vertex for vertex, data in lineage.has_data.items() if data]
    name = lineage.parameter_behind(sources[0])
    if not batches:
        raise outside_forward(name)
    if len(batches) == 1:
        raise ClippingError(
            f"the model's first input is not a tensor with a batch axis, so the samples of {name} "
            "are unknown. Call clipper.declare_batch(size) before this backward"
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
    if trace.ambiguous:
        second = replace(hypothesis, second_choice=True, probing=not _is_plain(trace))
        trace = _likelier(trace, _attempt(lineage, root, second), batch)
    if trace.mixed and batch.rival_size is not None:
        rival = _attempt(lineage, root, replace(hypothesis, batch=batch.rival_size, axis=1))
        if rival is not None and _is_plain(rival) and _has_whole_axis(rival):
            raise ClippingError(
                f"the model mixes the rows of its input on the way to {_last_parameter(trace)}, "
                "but not the columns. Pass batch_dim=1 if the samples lie along axis 1, or "
                "batch_dim=0 to clip each sample's gradient through the mixing"
            )
    if trace.guessed and batch.size > 1:
        convincing = _is_plain(trace) and _has_whole_axis(trace)
        if not (convincing or _matches_input(trace, batch)):
            raise no_samples(_last_parameter(trace), batch.size)
    return trace


def _attempt(lineage: Lineage, root: Vertex, hypothesis: Hypothesis) -> Trace | None:
    try:
        return Trace(lineage, root, hypothesis)
    except ClippingError:
        return None


def _likelier(first: Trace, second: Trace | None, batch: Batch) -> Trace:
    if second is None:
        return first
    for evidence in (lambda t: not t.mixed, _has_whole_axis, lambda t: _matches_input(t, batch)):
        if (verdict := evidence(first)) != evidence(second):
            return first if verdict else second
    return first


def _is_plain(trace: Trace) -> bool:
    return not (trace.mixed or trace.routed)


def _has_whole_axis(trace: Trace) -> bool:
    """Whether somewhere an axis is the batch and nothing else."""
    return any(
        (place := layout.locate(vertex.shapes[nr])) and vertex.shapes[nr][place[0]] == layout.slots
        for vertex, layouts in trace.layouts.items()
        for nr, layout in layouts.items()
        if layout.owners is None
    )


def _matches_input(trace: Trace, batch: Batch) -> bool:
    """Whether a first layer reads, in each sample's rows, that sample of the model's input."""
    if (tensor := batch.tensor()) is None:
        return False
    expected = tensor.movedim(batch.axis, 0).reshape(batch.size, -1).double().sum(1)
    for vertex, layouts in reversed(trace.layouts.items()):
        name = _FIRST_OPERANDS.get(vertex.kind)
        place = name and 0 in layouts and layouts[0].locate(vertex.shapes[0])
        if not name or not place or vertex not in trace.summed:
            continue
        if any(trace.lineage.has_data[source] for _, source, _ in trace.lineage.operands(vertex)):
            continue
        operand = vertex.saved(name)
        if operand is None or operand.numel() != tensor.numel() or place[0] >= operand.ndim:
            continue
        if operand.shape[place[0]] == vertex.shapes[0][place[0]]:
            sums = layouts[0].by_sample(operand, *place, batch.size).flatten(1).double().sum(1)
            if torch.allclose(sums, expected.to(sums.device)):
                return True
    return False


def _last_parameter(trace: Trace) -> str:
    cut = trace.cuts[0]
    return trace.lineage.parameter_behind(cut.vertex.source(cut.index)[0])


_FIRST_OPERANDS = {kind: names[0] for kind, names in kinds.MATMULS.items()} | {
    "Embedding": "indices",
    "Convolution": "input",
    "NativeLayerNorm": "input",
}
