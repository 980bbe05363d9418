"""Rounds points to float16 for the tensor cores: centred, and each row scaled by a power of two."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import launch, round_up
from ndsgd_kernels.backends.triton.numerics import INF, binade, widen
from ndsgd_kernels.backends.triton.tiles import filter_tile, fitted
from ndsgd_kernels.common.precision import accumulator

CENTRE_ROWS = 64
LARGEST_SQUARE = tl.constexpr(2.0**120)  # no score of such rows overflows


class Packed(NamedTuple):
    """Row i stands for halves[i]·units[i], whose squared length is squares[i].

    Where that would not do, the halves are zero and the square says why: +∞ for padding and
    non-finite rows, which are never neighbours, and −∞ for rows too large to score.
    """

    halves: Tensor  # [sets, rows, width], padded to whole tiles of the filter
    units: Tensor
    squares: Tensor


def centre_of(points: Tensor) -> Tensor:
    """[sets, D]. Any point gives right results; one amid the rows makes the filter sharp."""
    sample = points[:, :: max(1, points.shape[1] // CENTRE_ROWS)]
    return sample.nan_to_num(0, 0, 0).mean(1, dtype=accumulator(points.dtype)).contiguous()


def pack(points: Tensor, centre: Tensor) -> Packed:
    sets, rows, width = points.shape
    blocks = filter_tile(width)
    tile = fitted("pack", COLUMNS=width)
    height = round_up(rows, max(blocks["ROWS"], blocks["COLUMNS"], tile["ROWS"]))
    depth = round_up(width, blocks["DEPTH"])
    halves = points.new_empty(sets, height, depth, dtype=torch.float16)
    packed = Packed(halves, *points.new_empty(2, sets, height, dtype=torch.float32))
    arguments = points, set_strides(points), centre, packed, rows, width, height, depth
    launch(_pack, sets * height // tile["ROWS"], points.device, *arguments, **tile)
    return packed


def set_strides(points: Tensor) -> tuple[int, ...]:
    """A lone set's stride is left out: it changes with the number of rows, and would recompile."""
    return (points.stride(0) if len(points) > 1 else 0, *points.stride()[1:])


@triton.jit(do_not_specialize=["rows", "height"])
def _pack(
    points,
    strides,
    centre,
    out,
    rows,
    width,
    height,
    depth,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    first = tl.program_id(0).to(tl.int64) * ROWS
    place = first + tl.arange(0, ROWS)
    row = (first % height + tl.arange(0, ROWS))[:, None]
    points += first // height * strides[0] + row * strides[1]
    centre += first // height * width
    column = tl.arange(0, COLUMNS)[None, :]

    peaks = tl.zeros((ROWS, COLUMNS), tl.float32)
    missing = tl.broadcast_to(row >= rows, (ROWS, COLUMNS))
    for start in range(0, width, COLUMNS):
        raw, centred = _centred(points, strides[2], centre, row < rows, start + column, width)
        missing |= ~(tl.abs(raw) < INF)
        peaks = tl.maximum(peaks, tl.where(centred == centred, tl.abs(centred), INF))
    peak, missing = tl.max(peaks, 1), tl.max(missing.to(tl.int32), 1) > 0
    scored = ~missing & (peak * peak * (4 * width) <= LARGEST_SQUARE)
    unit, inverse = binade(tl.where(scored, peak, 1))

    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, COLUMNS):
        _, centred = _centred(points, strides[2], centre, row < rows, start + column, width)
        half = tl.where(scored[:, None], centred * inverse[:, None], 0).to(tl.float16)
        squares += widen(half) * widen(half)
        tl.store(out.halves + place[:, None] * depth + start + column, half, start + column < depth)
    square = tl.sum(squares, 1) * unit * unit
    tl.store(out.units + place, unit)
    tl.store(out.squares + place, tl.where(scored, square, tl.where(missing, INF, -INF)))


@triton.jit
def _centred(points, stride, centre, in_rows, column, width):
    raw = widen(tl.load(points + column.to(tl.int64) * stride, in_rows & (column < width), 0.0))
    return raw, (raw - tl.load(centre + column, column < width, 0.0)).to(tl.float32)
