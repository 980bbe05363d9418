"""Exact neighbours by direct search.

In every backend `x` is [B, N, D] and `reference` is [B, M, D] of the same dtype, or None for a
self-search. Strides are arbitrary, B and N are at least 1, D may be 0, and 1 <= k <= M (N - 1 in a
self-search). Results are contiguous.
"""

import math

import torch
from torch import Tensor

from ndsgd_kernels.common.precision import accumulator, widest
from ndsgd_kernels.common.progress import report

CHUNK_ELEMENTS = 1 << 21


def knn(x: Tensor, reference: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """Distances and int64 indices, [B, N, k], in the order of (returned distance, index).

    A non-finite row of `x` gets (NaN, -1). A non-finite row is nobody's neighbour, and a neighbour
    that is missing for that reason is (inf, -1).
    """
    dtype, wide = accumulator(x.dtype), widest(x.device)
    (sets, rows, width), y = x.shape, (x if reference is None else reference).to(wide)
    usable = y.isfinite().all(-1)[:, None]
    distances = x.new_empty(sets, rows, k, dtype=dtype)
    indices = x.new_empty(sets, rows, k, dtype=torch.int64)
    step = max(1, CHUNK_ELEMENTS // (sets * y.shape[1] * (1 + width // 16)))
    for start in range(0, rows, step):
        report(start / rows)
        chunk = slice(start, start + step)
        queries = x[:, chunk].to(wide)
        if dtype == wide and width:
            pairs = _lengths(queries[:, :, None] - y[:, None])
        else:
            pairs = torch.cdist(queries, y, compute_mode="donot_use_mm_for_euclid_dist").to(dtype)
        pairs.masked_fill_(~usable, math.nan)  # NaN sorts last
        if reference is None:
            pairs.diagonal(start, 1, 2).fill_(math.nan)
        nearest, order = (t[..., :k] for t in pairs.sort(stable=True))
        missing, broken = nearest.isnan(), ~queries.isfinite().all(-1, keepdim=True)
        distances[:, chunk] = nearest.masked_fill(missing, math.inf).masked_fill(broken, math.nan)
        indices[:, chunk] = order.masked_fill(missing | broken, -1)
    return distances, indices


def _lengths(vectors: Tensor) -> Tensor:
    """Euclidean lengths whose squares need not fit the dtype. Powers of two keep ties exact."""
    limits = torch.finfo(vectors.dtype)
    largest = vectors.abs().amax(-1).clamp(limits.tiny, limits.max / 2)
    unit = largest / largest.frexp().mantissa
    return (vectors / unit[..., None]).square_().sum(-1).sqrt() * unit


def with_graph(distances: Tensor, indices: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The same distances, differentiable in `x` and `y` by any means, at N·k·D memory."""
    counts = (distances > 0) & distances.isfinite()
    rows = indices.clamp(min=0).flatten(-2)[..., None].expand(*x.shape[:-2], -1, x.shape[-1])
    ends = y.expand(*x.shape[:-2], -1, -1).gather(-2, rows).unflatten(-2, indices.shape[-2:])
    offsets = (x[..., None, :].to(distances.dtype) - ends).where(counts[..., None], 1)
    unit = distances.where(counts, 1)
    lengths = torch.linalg.vector_norm(offsets / unit[..., None], dim=-1)
    return distances + (lengths - lengths.detach()) * unit


def knn_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
) -> tuple[Tensor, Tensor]:
    """Gradients for `x` and `reference`, in their dtype, given `grad` [B, N, k] for the distances.

    A pair counts only if its distance is positive and finite and its index is in [0, M). In a
    self-search both ends of a pair go to the first result. The second has shape [0] unless
    `to_reference` is true, which it never is in a self-search.
    """
    y = x if reference is None else reference
    counts = (distances > 0) & distances.isfinite() & (indices >= 0) & (indices < y.shape[1])
    grad, distances = grad.where(counts, 0), distances.where(counts, 1)
    both_ends = reference is None or to_reference
    to_x, to_y = grad.new_zeros(x.shape), grad.new_zeros(y.shape if both_ends else 0)
    for j in range(indices.shape[2]):
        index = indices[..., j].where(counts[..., j], 0)[..., None].expand_as(x)
        offset = x.to(grad.dtype) - y.gather(1, index)
        pull = offset.where(counts[..., j, None], 0) / distances[..., j, None] * grad[..., j, None]
        to_x = to_x + pull
        if both_ends:
            to_y.scatter_add_(1, index, -pull)
    if reference is None:
        return (to_x + to_y).to(x.dtype).contiguous(), x.new_empty(0)
    return to_x.to(x.dtype).contiguous(), to_y.to(x.dtype)
