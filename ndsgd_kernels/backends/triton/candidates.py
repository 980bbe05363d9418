"""Narrows a search on tensor cores to a few candidates that surely include the true neighbours.

One sweep deals the reference rows into groups and keeps each group's best score. The k-th best of
those bounds the k-th neighbour's distance. A second sweep lists the rows that may lie within that
bound. Neither sorts anything, and no score is ever written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import (
    cdiv,
    launch,
    power_of_two,
    round_up,
    splits_to_fill,
)
from ndsgd_kernels.backends.triton.numerics import INF, dot
from ndsgd_kernels.backends.triton.packing import Packed
from ndsgd_kernels.backends.triton.tiles import TILES, filter_tile

INF_BITS = tl.constexpr(0x7F800000)
UNDERFLOW = tl.constexpr(2.0**-100)  # more than underflow can take from a squared distance


def capacity(k: int) -> int:
    """Candidates kept for a query. With more, it is searched directly."""
    return round_up(256 + 4 * k, 16)


def groups(k: int, width: int) -> int:
    """With 3k groups, the bound lets in about 1.2k rows."""
    return max(filter_tile(width)["COLUMNS"], power_of_two(3 * k))


def error_bounds(width: int) -> tuple[float, float]:
    """(ε, γ): a packed row p is within ε‖p‖ of the true one; a score is within γ(‖p‖ + ‖q‖)².

    ε is float16's rounding, plus its subnormals and the centring. γ lets every addition on the
    tensor cores truncate, with a factor of about two to spare.
    """
    return 2.0**-11 + (4 + width**0.5) * 2.0**-24, (width + 32) * 2.0**-23


def find_candidates(
    queries: Packed, reference: Packed, first: int, rows: int, width: int, k: int
) -> tuple[Tensor, Tensor]:
    """Int32 counts [sets, padded rows] and lists [.., capacity] for `rows` queries from `first`.

    They hold each query's k nearest rows and every tie, in no order, unless the count is past
    the capacity.
    """
    (sets, height, depth), device = reference.halves.shape, reference.halves.device
    tile = filter_tile(width)
    padded, dealt = round_up(rows, tile["ROWS"]), groups(k, width)
    blocks, folds = padded // tile["ROWS"], dealt // tile["COLUMNS"]
    tiles = height // tile["COLUMNS"]
    splits = min(tiles, round_up(splits_to_fill(device, sets * blocks, tiles, 8), folds))
    minima = torch.full((sets, padded, dealt), INF_BITS.value, dtype=torch.int32, device=device)
    limits = minima.new_empty(sets, padded, dtype=torch.float32)
    counts, lists = minima.new_empty(sets, padded), minima.new_empty(sets, padded, capacity(k))

    rows_of = queries.halves.shape[1], first, padded
    sweep = sets * blocks * splits, device, queries, reference, *rows_of, height, splits
    launch(_group_minima, *sweep, minima, dealt, depth, **tile)
    options = TILES["threshold"].copy()
    at_once = max(1, min(tile["ROWS"], options.pop("ELEMENTS") // dealt))
    arguments = minima, queries.squares, *rows_of, limits, counts, k, *error_bounds(width)
    launch(_limits, cdiv(sets * padded, at_once), device, *arguments, at_once, dealt, **options)
    launch(_collect, *sweep, limits, counts, lists, capacity(k), depth, **tile)
    return counts, lists


@triton.jit
def _share(query_height, first, padded, height, splits, ROWS: tl.constexpr):
    """Where a program's queries start, packed and in the scratch; its set's start; its split."""
    program, blocks = tl.program_id(0), padded // ROWS
    row = program % blocks * ROWS
    which = (program // blocks // splits).to(tl.int64)
    split = program // blocks % splits
    return which * query_height + first + row, which * padded + row, which * height, split


@triton.jit
def _scores(
    queries,
    reference,
    row,
    column,
    squares,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """squares − 2·q·r for the tile at (row, column): packed squared distances, less ‖q‖²."""
    rows, columns, depth = tl.arange(0, ROWS), tl.arange(0, squares.shape[0]), tl.arange(0, DEPTH)
    left, right = queries.halves + row * WIDTH, reference.halves + column * WIDTH
    products = tl.zeros((ROWS, squares.shape[0]), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        a = tl.load(left + start + (rows[:, None] * WIDTH + depth[None, :]))
        b = tl.load(right + start + (columns[None, :] * WIDTH + depth[:, None]))
        products = dot(a, b, products)
    products *= tl.load(reference.units + column + columns)[None, :]
    return squares[None, :] - products * (2 * tl.load(queries.units + row + rows))[:, None]


@triton.jit(do_not_specialize=["query_height", "first", "padded", "height", "splits"])
def _group_minima(
    queries,
    reference,
    query_height,
    first,
    padded,
    height,
    splits,
    minima,
    groups,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    row, place, base, split = _share(query_height, first, padded, height, splits, ROWS)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    best = tl.full((ROWS, COLUMNS), INF, tl.float32)
    for tile in range(split, height // COLUMNS, splits):
        column = base + tile * COLUMNS
        # A row that is too large to score proves nothing: its −∞ becomes +∞.
        squares = tl.abs(tl.load(reference.squares + column + columns))
        best = tl.minimum(
            best, _scores(queries, reference, row, column, squares, WIDTH, ROWS, DEPTH)
        )
    best = tl.maximum(best + tl.abs(tl.load(queries.squares + row + rows))[:, None], UNDERFLOW)
    minima += place * groups + split % (groups // COLUMNS) * COLUMNS
    # Positive floats are ordered as their bits, and a minimum does not depend on who comes first.
    bits = best.to(tl.int32, bitcast=True)
    tl.atomic_min(minima + (rows[:, None] * groups + columns[None, :]), bits, sem="relaxed")


@triton.jit(do_not_specialize=["query_height", "first", "padded", "k"])
def _limits(
    minima,
    squares,
    query_height,
    first,
    padded,
    limits,
    counts,
    k,
    epsilon,
    gamma,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """The highest score that a true neighbour can have. Also empties the lists."""
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    bits = tl.load(minima + place[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :])
    kth = tl.zeros((ROWS,), tl.int32)
    for step in range(21):  # bisect all but the last ten bits, then round up
        trial = kth | ((1 << 30) >> step)
        kth = tl.where(tl.sum(tl.where(bits < trial[:, None], 1.0, 0.0), 1) < k, trial, kth)
    kth = tl.minimum(kth + (1 << 10), INF_BITS).to(tl.float32, bitcast=True)

    # A row at distance d from q has length at most ‖q‖ + d, so each error is bounded by those two.
    square = tl.load(squares + place // padded * query_height + first + place % padded)
    shift = 2 * epsilon * tl.sqrt(tl.abs(square))
    slack = 8 * gamma * tl.abs(square) + UNDERFLOW
    packed_radius = tl.sqrt((kth + slack) / (1 - 2 * gamma))  # holds k packed rows
    true_radius = packed_radius * (1 + epsilon) + shift  # holds k true rows
    reach = (true_radius * (1 + 2.0**-19) + shift) / (1 - epsilon)  # and what may round to a tie
    limit = reach * reach * (1 + 2 * gamma) + slack - square
    tl.store(limits + place, tl.where(tl.abs(square) < INF, limit, -square))
    tl.store(counts + place, 0)


@triton.jit(do_not_specialize=["query_height", "first", "padded", "height", "splits"])
def _collect(
    queries,
    reference,
    query_height,
    first,
    padded,
    height,
    splits,
    limits,
    counts,
    lists,
    capacity,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    row, place, base, split = _share(query_height, first, padded, height, splits, ROWS)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    limit = tl.load(limits + place + rows)[:, None]
    place = tl.broadcast_to(place + rows[:, None], (ROWS, COLUMNS // 32))
    for tile in range(split, height // COLUMNS, splits):
        column = base + tile * COLUMNS
        squares = tl.load(reference.squares + column + columns)
        hits = _scores(queries, reference, row, column, squares, WIDTH, ROWS, DEPTH) <= limit
        # Hits are rare, so they are gathered into words and only those are looked through.
        bits = tl.where(hits, 1 << (columns % 32)[None, :], 0)
        words = tl.sum(tl.reshape(bits, (ROWS, COLUMNS // 32, 32)), 2)
        origin = tile * COLUMNS + 32 * tl.arange(0, COLUMNS // 32)[None, :]
        while tl.max(tl.max((words != 0).to(tl.int32), 1), 0) > 0:
            lowest = words & -words
            bit = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
            slot = tl.atomic_add(counts + place, 1, words != 0, sem="relaxed")
            fits = (words != 0) & (slot < capacity)
            tl.store(lists + place * capacity + slot, origin + bit, fits)
            words = tl.where(fits, words ^ lowest, 0)
