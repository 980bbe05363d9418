"""Checks that attention over a row of packed documents stays within each document.

By its shapes, attention mixes every token of a row. Only its mask, or the zeros among its
probabilities, can show that it does not.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch import nodes, saved
from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.analysis.graph import Vertex
from ndsgd_kernels.clipping.analysis.layout import NOBODY, Layout

# A score with this added has a probability of exactly 0.
MASKED = -1e4

Check = tuple[
    Vertex, Callable[[], Tensor]
]  # reads that vertex's saved tensors; True if samples mix


def check_for(
    op: Vertex, index: int, rows: Layout, keys: Layout, users: dict[Vertex, list[Vertex]]
) -> Check | None:
    """How to tell whether operand `index`, keys or values, gets another sample's gradient."""
    shape = op.input_shape(index)
    if op.kind in kinds.ATTENTION and index in (1, 2):
        owners = rows.owner_map(op.shapes[0]), keys.owner_map(shape).mT
        return _checked(op, _mask_lets_through, op, *owners)
    if op.kind not in ("Mm", "Bmm", "Baddbmm") or index != len(op.inputs) - 1:
        return None
    queries, right = rows.owner_map(op.shapes[0]), keys.owner_map(shape)
    if right.shape[-1] == 1:  # probabilities @ values
        return _checked(
            op,
            functools.partial(_is_nonzero, kinds.MATMULS[op.kind][0], None),
            op,
            queries,
            right.mT,
        )
    softmax = op  # queries @ keys
    while softmax.kind not in ("Softmax", "SafeSoftmax"):
        following = users[softmax]
        passes = kinds.ELEMENTWISE | kinds.RESHAPES | kinds.SOFTMAXES
        if len(following) != 1 or following[0].kind not in passes:
            return None
        softmax = following[0]
    if torch.Size(softmax.shapes[0]).numel() != torch.Size(op.shapes[0]).numel():
        return None
    reach = functools.partial(_is_nonzero, "result", op.shapes[0])
    return _checked(softmax, reach, softmax, queries, right)


def _checked(
    holder: Vertex, reach: Callable[[Vertex], Tensor], op: Vertex, queries: Tensor, keys: Tensor
) -> Check | None:
    if queries.shape[-1] != 1 or keys.shape[-2] != 1:
        return None

    def mixes() -> Tensor:
        attends = reach(op)
        rows, columns = queries.to(attends.device), keys.to(attends.device)
        return (attends & (rows != columns) & (rows != NOBODY)).any()

    return holder, mixes


def _is_nonzero(name: str, shape: tuple[int, ...] | None, op: Vertex) -> Tensor:
    is_nonzero = saved.peek(op.node, name) != 0
    return is_nonzero if shape is None else is_nonzero.reshape(shape)


def _mask_lets_through(op: Vertex) -> Tensor:
    name = next((each for each in ("attn_mask", "attn_bias") if saved.has(op.node, each)), None)
    mask = saved.peek(op.node, name) if name else None
    sizes = op.shapes[0][-2], next(shape for shape in op.operand_shapes[1:3] if shape)[-2]
    if mask is None:
        mask = torch.zeros((), device=nodes.output_device(op.node))
    allowed = mask > MASKED
    if nodes.setting(op.node, "is_causal"):
        allowed = allowed & torch.ones(sizes, dtype=torch.bool, device=mask.device).tril()
    return allowed
