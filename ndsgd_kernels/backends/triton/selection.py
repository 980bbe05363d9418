"""Measures each query's candidates exactly, keeps the k nearest, and takes their Hill estimate."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import cdiv, launch, round_up
from ndsgd_kernels.backends.triton.numerics import INF, binade, widen
from ndsgd_kernels.backends.triton.packing import set_strides
from ndsgd_kernels.backends.triton.tiles import fitted, for_dtype

LAST_INDEX = tl.constexpr(2**31 - 1)


class Found(NamedTuple):
    distances: Tensor
    indices: Tensor
    estimates: Tensor | None


def pool_size(k: int) -> int:
    """Room for the k nearest so far, as many newcomers, and a block of candidates."""
    return round_up(2 * k, 32) + 128


def select(
    x: Tensor,
    reference: Tensor,
    own_row: int | None,
    candidates: tuple[Tensor, Tensor] | None,
    out: Found,
) -> None:
    """Fill `out`. In a self-search, x's first row is row `own_row` of the reference."""
    (sets, rows, width), k = x.shape, out.indices.shape[2]
    tile, size = fitted(for_dtype("select", out.distances.dtype), DEPTH=width), pool_size(k)
    pool = (
        out.distances.new_empty(sets * rows, size),
        x.new_empty(sets * rows, size, dtype=torch.int32),
    )
    counts, lists = candidates or (None, None)
    padded, capacity = (0, 0) if lists is None else lists.shape[1:]
    points = x, set_strides(x), reference, set_strides(reference), width
    sizes = sets * rows, rows, reference.shape[1], -LAST_INDEX.value if own_row is None else own_row
    arguments = *points, *sizes, counts, lists, padded, capacity, pool, size, *out, k
    launch(_select, cdiv(sets * rows, tile["ROWS"]), x.device, *arguments, **tile)


@triton.jit(
    do_not_specialize=["queries", "rows", "references", "own_row", "padded", "k"],
    do_not_specialize_on_alignment=["distances", "indices", "estimates"],
)
def _select(
    x,
    x_strides,
    y,
    y_strides,
    width,
    queries,
    rows,
    references,
    own_row,
    counts,
    lists,
    padded,
    capacity,
    pool,
    pool_size,
    distances,
    indices,
    estimates,
    k,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Candidates that beat the k-th best so far join a pool, which is ranked when it fills.

    The pool and the results belong to this program alone, so a barrier orders their accesses.
    """
    query = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    live, which, row = query < queries, query // rows, query % rows
    x += which * x_strides[0] + row * x_strides[1]
    y += which * y_strides[0]
    pool_distances, pool_indices = pool[0] + query * pool_size, pool[1] + query * pool_size
    distances += query * k
    indices += query * k
    lane = tl.arange(0, COLUMNS)[None, :]

    finite = live
    for start in range(0, width, COLUMNS):
        at = start + lane.to(tl.int64)
        values = widen(tl.load(x + at * x_strides[2], live & (at < width), 0.0))
        finite &= tl.min((tl.abs(values) < INF).to(tl.int32), 1)[:, None] > 0
    count = tl.where(finite, references, 0)
    if lists is not None:
        listed = tl.load(counts + which * padded + row, live, 0)
        filtered = (listed >= 0) & (listed <= capacity)
        count = tl.where(filtered & finite, listed, count)
        lists += (which * padded + row) * capacity

    kept = tl.zeros((ROWS, 1), tl.int32)
    worst = tl.full((ROWS, 1), INF, distances.dtype.element_ty)
    worst_index = tl.full((ROWS, 1), LAST_INDEX, tl.int32)
    most = tl.max(tl.max(count, 1), 0)
    for start in range(0, most, COLUMNS):
        index = tl.broadcast_to(start + lane, (ROWS, COLUMNS))
        wanted = index < count
        if lists is not None:
            index = tl.where(filtered, tl.load(lists + index, wanted & filtered, 0), index)
        wanted &= (index < references) & (index != own_row + row)
        neighbours = y + index.to(tl.int64) * y_strides[1]
        distance = _measure(x, x_strides[2], live, neighbours, y_strides[2], wanted, width, DEPTH)
        distance = distance.to(worst.dtype)
        wanted &= _before(distance, index, worst, worst_index)
        slot = kept + tl.cumsum(wanted.to(tl.int32), 1) - 1
        tl.store(pool_distances + slot, distance, wanted)
        tl.store(pool_indices + slot, index, wanted)
        kept += tl.sum(wanted.to(tl.int32), 1)[:, None]

        last = start + COLUMNS >= most
        if last | (tl.max(tl.max(kept, 1), 0) + COLUMNS > pool_size):
            tl.debug_barrier()
            _rank(pool_distances, pool_indices, kept, distances, indices, k, lane)
            tl.debug_barrier()
            kept = tl.minimum(kept, k)
            worst = tl.load(distances + k - 1, kept == k, INF)
            worst_index = tl.load(indices + k - 1, kept == k, LAST_INDEX).to(tl.int32)
            for begin in range(0, tl.where(last, 0, k), COLUMNS):
                best = begin + lane
                tl.store(pool_distances + best, tl.load(distances + best, best < kept), best < kept)
                tl.store(pool_indices + best, tl.load(indices + best, best < kept), best < kept)

    for start in range(0, k, COLUMNS):
        missing = live & (start + lane >= kept) & (start + lane < k)
        tl.store(distances + start + lane, tl.where(finite, INF, float("nan")), missing)
        tl.store(indices + start + lane, -1, missing)
    if estimates is not None:
        tl.store(estimates + query, _hill(distances, kept == k, k, lane), live)


@triton.jit
def _before(distance, index, other, other_index):
    return (distance < other) | ((distance == other) & (index < other_index))


@triton.jit
def _measure(x, x_stride, live, y, y_stride, wanted, width, DEPTH: tl.constexpr):
    """Float64 distances from x [R, 1] to y [R, C], by subtraction; NaN where y is not finite."""
    pair = x[:, :, None], x_stride, live[:, :, None], y[:, :, None], y_stride, wanted[:, :, None]
    depth = tl.arange(0, DEPTH)[None, None, :]
    total = tl.zeros(y.shape, tl.float64)
    if x.dtype.element_ty == tl.float64:  # the squares may be out of range
        peak = tl.zeros(y.shape, tl.float64)
        for start in range(0, width, DEPTH):
            offset, other = _offsets(pair, start + depth, width)
            peak = tl.maximum(peak, tl.max(tl.abs(offset), 2))
            total += tl.sum(other * 0, 2)
        unit, inverse = binade(peak)
        for start in range(0, width, DEPTH):
            offset, _ = _offsets(pair, start + depth, width)
            offset *= inverse[:, :, None]
            total += tl.sum(offset * offset, 2)
        return tl.sqrt(total) * unit
    else:
        for start in range(0, width, DEPTH):
            offset, _ = _offsets(pair, start + depth, width)
            total += tl.sum(offset * offset, 2)
        return tl.where(total < INF, tl.sqrt(total), float("nan"))


@triton.jit
def _offsets(pair, at, width):
    x, x_stride, live, y, y_stride, wanted = pair
    query = widen(tl.load(x + at.to(tl.int64) * x_stride, live & (at < width), 0.0))
    other = widen(tl.load(y + at.to(tl.int64) * y_stride, wanted & (at < width), 0.0))
    return query.to(tl.float64) - other.to(tl.float64), other


@triton.jit
def _rank(pool_distances, pool_indices, kept, distances, indices, k, lane):
    """Write the pool's k best to the results. An entry's place is the number that precede it."""
    most = tl.max(tl.max(kept, 1), 0)
    rival = tl.arange(0, 16)[None, None, :]
    for start in range(0, most, lane.shape[1]):
        inside = start + lane < kept
        distance = tl.load(pool_distances + start + lane, inside, 0.0)
        index = tl.load(pool_indices + start + lane, inside, 0)
        before = tl.zeros((index.shape[0], index.shape[1], 16), tl.int32)
        for begin in range(0, most, 16):
            exists = begin + rival < kept[:, :, None]
            others = tl.load(pool_distances[:, :, None] + begin + rival, exists, INF)
            theirs = tl.load(pool_indices[:, :, None] + begin + rival, exists, LAST_INDEX)
            before += _before(others, theirs, distance[:, :, None], index[:, :, None]).to(tl.int32)
        ahead = tl.sum(before, 2)
        tl.store(distances + ahead, distance, inside & (ahead < k))
        tl.store(indices + ahead, index, inside & (ahead < k))


@triton.jit
def _hill(distances, complete, k, lane):
    far = tl.load(distances + k - 1, complete, INF).to(tl.float64)
    count = tl.zeros(far.shape, tl.int32)
    total = tl.zeros(far.shape, tl.float64)
    for start in range(0, k, lane.shape[1]):
        near = tl.load(distances + start + lane, (far < INF) & (start + lane < k), 0.0)
        counted = near > 0
        near = tl.where(counted, near.to(tl.float64), 1)
        # log(1 + u), with Kahan's correction for a ratio near 1.
        excess = (far - near) / near
        ratio = 1 + excess
        logs = tl.where(ratio == 1, excess, tl.log(ratio) * (excess / (ratio - 1)))
        if distances.dtype.element_ty == tl.float64:
            logs = tl.where(excess < INF, logs, tl.log(far) - tl.log(near))
        total += tl.sum(tl.where(counted, logs, 0), 1)[:, None]
        count += tl.sum(counted.to(tl.int32), 1)[:, None]
    return tl.where(total > 0, count / total, float("nan"))
