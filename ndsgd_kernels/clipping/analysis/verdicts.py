"""What a trace says for or against the reading of the inputs that it started from."""

import math

import torch

from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.analysis.graph import Vertex
from ndsgd_kernels.clipping.analysis.routing import step_sizes
from ndsgd_kernels.clipping.analysis.trace import Trace


def _mixing(trace: Trace) -> set[Vertex]:
    """Where samples meet, among the ops that have been looked at, other than in a total."""
    return {op for op in trace.ownership.mixing if math.prod(op.shapes[0]) > 1}


def model_mixes(trace: Trace) -> bool:
    twins = (twin for op in trace.loss.vertices for twin, _ in op.taped.values())
    return bool(trace.mixed or _mixing(trace).difference(trace.loss.vertices, twins))


def is_clean(trace: Trace) -> bool:
    """Whether the samples stay apart in the model, and in the loss until its terms are added."""
    trace.ownership.may_probe = False
    for op in trace.loss.vertices:
        if math.prod(op.shapes[0]) > 1:
            trace.ownership.of(op, 0)
    return not (trace.mixed or _mixing(trace))


def steps_through(trace: Trace) -> bool:
    """Whether a recurrent layer takes the only sample for one time step of a larger batch."""
    scans = (op for op in trace.layouts if op.kind == kinds.TIME_SCAN and trace.batch == 1)
    return any(len(sizes := op.read(step_sizes)) == 1 and sizes[0] > 1 for op in scans)


def leads(trace: Trace, axis: int) -> bool:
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


def has_every_sample(trace: Trace) -> bool:
    maps = (edge.layout.owner_map(edge.op.input_shape(edge.index)) for edge in trace.loss.boundary)
    present = {owner for each in maps for owner in each.unique().tolist()}
    return present >= set(range(trace.batch))


def picks_the_diagonal(trace: Trace) -> list[bool]:
    """For each cross-entropy on a matrix of pairs, whether row i's label is i."""
    is_clean(trace)
    losses = (op for op in trace.loss.vertices if op.kind == "NllLoss")
    targets = [op.values("target") for op in losses if op.source(0)[0] in trace.ownership.pairs]
    return [torch.equal(each, torch.arange(len(each), device=each.device)) for each in targets]
