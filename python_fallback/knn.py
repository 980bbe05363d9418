"""Exact neighbours by direct search.

In every backend `x` is [B, N, D] and `reference` is [B, M, D], or None for a self-search. Strides
are arbitrary, B and N are at least 1, D may be 0, and 1 <= k <= M (N - 1 in a self-search). Results
are contiguous. A backend with `NATIVE_METRICS` also takes a metric, and in a forward search a
reference whose dtype is narrower than that of `x`; `ops/adapters.py` supplies both for the others.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ndsgd_kernels.common.precision import accumulator, widest
from ndsgd_kernels.common.progress import report

NATIVE_METRICS = True
CHUNK_ELEMENTS = 1 << 21


def knn(
    x: Tensor, reference: Tensor | None, k: int, metric: str = "euclidean"
) -> tuple[Tensor, Tensor]:
    """Distances and int64 indices, [B, N, k], in the order of (returned distance, index).

    A non-finite row of `x` gets (NaN, -1). A non-finite row is nobody's neighbour, and a neighbour
    that is missing for that reason is (inf, -1). Inner products are negated while they are ranked,
    so the largest comes first and a missing one is -inf.
    """
    dtype, (sets, rows, width) = accumulator(x.dtype), x.shape
    widen = directions if metric == "cosine" else lambda t: t.to(widest(x.device))
    y = widen(x if reference is None else reference)
    usable = y.isfinite().all(-1)[:, None]
    distances = x.new_empty(sets, rows, k, dtype=dtype)
    indices = x.new_empty(sets, rows, k, dtype=torch.int64)
    step = max(1, CHUNK_ELEMENTS // (sets * y.shape[1] * (1 + width // 16)))
    for start in range(0, rows, step):
        report(start / rows)
        chunk = slice(start, start + step)
        queries = widen(x[:, chunk])
        pairs = _all_pairs(queries, y, metric, spare_digits=dtype != y.dtype).to(dtype)
        pairs.masked_fill_(~usable, math.nan)  # NaN sorts last
        if reference is None:
            pairs.diagonal(start, 1, 2).fill_(math.nan)
        nearest, order = (t[..., :k] for t in pairs.sort(stable=True))
        missing, broken = nearest.isnan(), ~queries.isfinite().all(-1, keepdim=True)
        distances[:, chunk] = nearest.masked_fill(missing, math.inf).masked_fill(broken, math.nan)
        indices[:, chunk] = order.masked_fill(missing | broken, -1)
    return 0 - distances if metric == "inner_product" else distances, indices


def _all_pairs(x: Tensor, y: Tensor, metric: str, spare_digits: bool) -> Tensor:
    """[B, N, M]. Without `spare_digits`, products may overflow, and equal pairs tie only if their
    sums are taken in the same order, which torch's faster routines do not promise."""
    plain = spare_digits or not x.shape[-1]
    if metric == "inner_product":
        if plain:
            return -(x @ y.mT)
        x_unit, y_unit = _magnitudes(x)[:, :, None], _magnitudes(y)[:, None]
        products = ((x / x_unit)[:, :, None] * (y / y_unit.mT)[:, None]).sum(-1)
        return -(products * x_unit.minimum(y_unit) * x_unit.maximum(y_unit))
    if plain:
        lengths = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
    else:
        offsets = x[:, :, None] - y[:, None]
        unit = _magnitudes(offsets)
        lengths = (offsets / unit[..., None]).square_().sum(-1).sqrt() * unit
    return lengths.square() / 2 if metric == "cosine" else lengths


def _magnitudes(vectors: Tensor) -> Tensor:
    """A power of two near each vector's largest feature. Dividing by it keeps ties exact."""
    limits = torch.finfo(vectors.dtype)
    largest = vectors.abs().amax(-1).clamp(limits.tiny, limits.max / 2)
    return largest / largest.frexp().mantissa


def _polar(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unit rows, wide enough that small angles survive; inverse lengths; which rows have both."""
    x = x.to(widest(x.device))
    largest = x.detach().abs().amax(-1, keepdim=True)
    usable = (largest > 0) & largest.isfinite()
    largest = largest.where(usable, 1)
    # After this division the squares are in range, and parallel rows are equal to the last bit.
    x = x.where(usable, 1) / largest
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x / length, 1 / length / largest, usable


def directions(x: Tensor) -> Tensor:
    """The rows at unit length, between which 1 - cos is half the squared distance. A zero row
    becomes NaN."""
    unit, _, usable = _polar(x)
    return unit.where(usable, math.nan)


def with_graph(distances: Tensor, indices: Tensor, x: Tensor, y: Tensor, metric: str) -> Tensor:
    """The same distances, differentiable in `x` and `y` by any means, at N·k·D memory."""
    counts = (indices >= 0) if metric == "inner_product" else (distances > 0) & distances.isfinite()
    x, y = (directions(t) if metric == "cosine" else t.to(distances.dtype) for t in (x, y))
    rows = indices.clamp(min=0).flatten(-2)[..., None].expand(*x.shape[:-2], -1, x.shape[-1])
    ends = y.expand(*x.shape[:-2], -1, -1).gather(-2, rows).unflatten(-2, indices.shape[-2:])
    starts, ends = x[..., None, :].where(counts[..., None], 1), ends.where(counts[..., None], 0)
    if metric == "euclidean":
        unit = distances.where(counts, 1)
        lengths = torch.linalg.vector_norm((starts - ends) / unit[..., None], dim=-1)
        return distances + (lengths - lengths.detach()) * unit
    values = ((starts - ends).square() / 2 if metric == "cosine" else starts * ends).sum(-1)
    return distances + (values - values.detach()).to(distances.dtype)


def knn_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
    metric: str = "euclidean",
) -> tuple[Tensor, Tensor]:
    """Gradients for `x` and `reference`, in their dtype, given `grad` [B, N, k] for the distances.

    A pair counts only if its index is in [0, M) and, unless it is an inner product, its distance is
    positive and finite. In a self-search both ends of a pair go to the first result. The second has
    shape [0] unless `to_reference` is true, which it never is in a self-search.
    """
    if metric == "cosine":
        return cosine_backward(knn_backward, grad, x, reference, distances, indices, to_reference)
    y = x if reference is None else reference
    counts = (indices >= 0) & (indices < y.shape[1])
    if metric == "euclidean":
        counts &= (distances > 0) & distances.isfinite()
    grad, distances = grad.where(counts, 0), distances.where(counts, 1)
    both_ends = reference is None or to_reference
    to_x, to_y = grad.new_zeros(x.shape), grad.new_zeros(y.shape if both_ends else 0)
    for j in range(indices.shape[2]):
        index = indices[..., j].where(counts[..., j], 0)[..., None].expand_as(x)
        start, end = (
            t.to(grad.dtype).where(counts[..., j, None], 0) for t in (x, y.gather(1, index))
        )
        if metric == "euclidean":
            by_start = (start - end) / distances[..., j, None]
            by_end = -by_start
        else:
            by_start, by_end = end, start
        to_x = to_x + by_start * grad[..., j, None]
        if both_ends:
            to_y.scatter_add_(1, index, by_end * grad[..., j, None])
    if reference is None:
        return (to_x + to_y).to(x.dtype).contiguous(), x.new_empty(0)
    return to_x.to(x.dtype).contiguous(), to_y.to(x.dtype)


def cosine_backward(
    euclidean_backward: Callable[..., tuple[Tensor, Tensor]],
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
) -> tuple[Tensor, Tensor]:
    """`knn_backward` for 1 - cos, which is |u - v|² / 2 for unit rows u and v. Its gradient u - v
    is the Euclidean one at a distance of 1."""

    def to_row(to_unit: Tensor, unit: Tensor, inverse_length: Tensor, _: Tensor) -> Tensor:
        across = to_unit - unit * (to_unit * unit).sum(-1, keepdim=True)
        return (across * inverse_length).to(x.dtype).contiguous()

    polar_x = _polar(x)
    polar_y = polar_x if reference is None else _polar(reference)
    u, v = polar_x[0], None if reference is None else polar_y[0]
    ones = ((distances > 0) & distances.isfinite()).to(u.dtype)
    to_u, to_v = euclidean_backward(grad.to(u.dtype), u, v, ones, indices, to_reference)
    return to_row(to_u, *polar_x), to_row(to_v, *polar_y) if to_reference else x.new_empty(0)
