"""Finds first layers that the tape did not see, but that saved one of the inputs itself.

That is so under TorchScript, and for work outside the forward that is declared after it.
"""

import math

import torch

from ndsgd_kernels.clipping._torch import saved
from ndsgd_kernels.clipping.analysis import axes
from ndsgd_kernels.clipping.analysis.dependence import Dependence
from ndsgd_kernels.clipping.analysis.graph import Edge, Graph
from ndsgd_kernels.clipping.analysis.layout import Layout
from ndsgd_kernels.clipping.analysis.samples import Samples
from ndsgd_kernels.clipping.recording.inputs import Memory, memory_of

# The name under which a layer saves its data, and which operand that is.
_DATA_OPERANDS = {
    "Mm": ("self", 0),
    "Bmm": ("self", 0),
    "Mv": ("self", 0),
    "Addmm": ("mat1", 1),
    "Baddbmm": ("batch1", 1),
    "Embedding": ("indices", 1),
    "Convolution": ("input", 0),
    "NativeLayerNorm": ("input", 0),
}


def aliased_layers(
    graph: Graph, dependence: Dependence, samples: Samples, seeds: dict[Edge, Layout]
) -> dict[Edge, Layout]:
    """The layouts of those layers' outputs, from the seeded inputs'."""
    given = [(each.memory, seeds.get(each.edge(graph))) for each in samples.sources]
    found = {}
    for op in dependence.operands:
        if op.kind not in _DATA_OPERANDS or op in dependence.observed:
            continue
        name, index = _DATA_OPERANDS[op.kind]
        if any(op.inputs[index : index + 1]) or (data := saved.peek(op.node, name)) is None:
            continue
        shape, result, memory = tuple(data.shape), op.shapes[0], memory_of(data)
        axis_map = axes.axis_map(op, index, shape, result) or []
        for layout in (layout for other, layout in given if layout and _are_same(memory, other)):
            if carried := axes.carry_forward(layout, axis_map, shape, result):
                found[op, 0] = carried
    graph.evidence.is_complete &= not found
    return found


def _are_same(first: Memory, second: Memory) -> bool:
    """Whether two tensors have the same elements in the same order."""
    if first.address != second.address or math.prod(first.shape) != math.prod(second.shape):
        return False
    views = (torch.empty_strided(m.shape, m.strides, device="meta") for m in (first, second))
    return first == second or all(view.is_contiguous() for view in views)
