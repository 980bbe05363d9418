"""Copies [B, T, C] tensors into row-major order, a square tile at a time.

torch's copy of a transposed tensor reads or writes it element by element, far below bandwidth.
"""

import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import cdiv, launch, round_up, strides
from ndsgd_kernels.backends.triton.numerics import narrow, widen
from ndsgd_kernels.backends.triton.table import address_table, as_pointer, find_row
from ndsgd_kernels.backends.triton.tiles import fitted

VECTOR_BYTES = 16  # the widest load, and the only one that is pipelined past the first-level cache


def channels_last(x: Tensor) -> Tensor:
    """x, copied if its last axis is not contiguous."""
    return x if x.stride(2) == 1 or x.shape[2] == 1 else row_major([x], x.shape[2])


def is_aligned(x: Tensor) -> bool:
    """Whether every row of x is a whole number of aligned vectors."""
    sample, position, channel = strides(x)
    offsets = (x.shape[2] | sample | position) * x.itemsize | x.data_ptr()
    return channel == 1 and offsets % VECTOR_BYTES == 0


def aligned(x: Tensor) -> Tensor:
    """x, or an aligned copy whose rows end in zeros."""
    return x if is_aligned(x) else row_major([x], round_up(x.shape[2], VECTOR_BYTES // x.itemsize))


def row_major(tensors: list[Tensor], padded_width: int, weights: Tensor | None = None) -> Tensor:
    """[len(tensors)·B, T, padded_width]: contiguous copies, with each sample times its weight.

    Several tensors must be aligned, and of one shape, layout and dtype.
    """
    x = tensors[0]
    batch, positions, width = x.shape
    out = x.new_empty(len(tensors) * batch, positions, padded_width)
    tile = fitted("copy", ROWS=positions, COLUMNS=padded_width)
    tiles = cdiv(positions, tile["ROWS"]) * cdiv(padded_width, tile["COLUMNS"])
    source = x, address_table(batch, tensors), strides(x)
    arguments = *source, weights, out, positions, width, padded_width
    launch(_copy, len(tensors) * batch * tiles, x.device, *arguments, **tile)
    return out


@triton.jit(do_not_specialize_on_alignment=["weights"])
def _copy(
    x,
    table,
    steps,
    weights,
    out,
    positions,
    width,
    padded_width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program = tl.program_id(0)
    down, across = (positions + ROWS - 1) // ROWS, (padded_width + COLUMNS - 1) // COLUMNS
    sample = program // across // down
    out += sample.to(tl.int64) * positions * padded_width
    if table is not None:
        sample, address = find_row(table, sample)
        x = as_pointer(address, x.dtype.element_ty, True)
    rows = ((program // across % down).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = ((program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    x += sample.to(tl.int64) * steps[0] + rows * steps[1] + columns * steps[2]
    values = tl.load(x, (rows < positions) & (columns < width), 0.0)
    if weights is not None:
        values = widen(values)
        values = narrow(values * tl.load(weights + sample).to(values.dtype), out.dtype.element_ty)
    tl.store(
        out + rows * padded_width + columns, values, (rows < positions) & (columns < padded_width)
    )
