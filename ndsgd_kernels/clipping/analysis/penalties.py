"""Refuses a term that could be either a penalty or the samples' own."""

from ndsgd_kernels.clipping.analysis import refusals
from ndsgd_kernels.clipping.analysis.graph import Graph, is_leaf
from ndsgd_kernels.clipping.analysis.samples import Samples
from ndsgd_kernels.clipping.analysis.trace import Trace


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
