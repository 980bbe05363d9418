"""Nested and jagged tensors, whose component i is sample i. No op mixes their components."""

import torch

from ndsgd_kernels.clipping._torch import saved
from ndsgd_kernels.clipping._torch.nodes import NESTED, Node
from ndsgd_kernels.clipping.analysis.graph import Vertex
from ndsgd_kernels.clipping.analysis.layout import Layout, from_owners

COMPONENTS = Layout(())

_FLATTEN = ("NestedGetValues", "Values")
_KEEP_ROWS = ("ToPaddedTensor", "to_padded_tensor", "Sum", "Mean", "Max", "Min", "Amax", "Amin")


def result_layouts(op: Vertex, owned: dict[int, Layout], batch: int) -> dict[int, Layout]:
    if NESTED in op.shapes:
        dense = {index: each for index, each in owned.items() if each is not COMPONENTS}
        if not all(_is_in_order(op, index, each, batch) for index, each in dense.items()):
            return {}
        return {output: COMPONENTS for output, shape in enumerate(op.shapes) if shape == NESTED}
    shape = op.shapes[0]
    if op.kind == "Unbind" and len(op.shapes) == batch:
        return {output: Layout((), torch.tensor(output)) for output in range(batch)}
    if op.kind in _FLATTEN and not op.is_taped:
        owners = torch.repeat_interleave(op.read(_sizes))
        return {0: from_owners(owners.view(-1, *[1] * (len(shape) - 1)), shape, batch)}
    return {0: Layout.along(shape, 0)} if op.kind in _KEEP_ROWS and shape[:1] == (batch,) else {}


def _sizes(node: Node) -> torch.Tensor:
    """The rows that each component has among the values, or its elements if they are flat."""
    tensor = saved.peek(node, "self")
    if tensor.layout == torch.jagged:
        return tensor.offsets().diff().cpu()
    return torch.tensor([each.numel() for each in tensor.unbind()])


def _is_in_order(op: Vertex, index: int, layout: Layout, batch: int) -> bool:
    """Whether a dense operand lists the samples one after the other, as the components do."""
    if len(op.inputs) == batch and not layout.digits:  # the components, one by one
        return layout.owners is not None and int(layout.owners) == index
    owners = layout.owner_map(op.input_shape(index))
    return len(owners) > 1 and bool((owners.flatten().diff() >= 0).all())
