"""Copies a [B, T, C] tensor into row-major order, a square tile at a time.

torch's copy of a transposed tensor reads or writes it element by element, far below bandwidth.
"""

import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import cdiv, launch, sample_stride
from ndsgd_kernels.backends.triton.numerics import narrow, widen
from ndsgd_kernels.backends.triton.tiles import fitted


def channels_last(x: Tensor) -> Tensor:
    """x, copied if its last axis is not contiguous."""
    return x if x.stride(2) == 1 or x.shape[2] == 1 else row_major(x)


def row_major(x: Tensor, weights: Tensor | None = None) -> Tensor:
    """A contiguous copy, with each sample times its weight."""
    batch, positions, width = x.shape
    out, tile = x.new_empty(x.shape), fitted("copy", ROWS=positions, COLUMNS=width)
    programs = batch * cdiv(positions, tile["ROWS"]) * cdiv(width, tile["COLUMNS"])
    strides = sample_stride(x), *x.stride()[1:]
    launch(_copy, programs, x.device, x, strides, weights, out, positions, width, **tile)
    return out


@triton.jit(do_not_specialize_on_alignment=["weights"])
def _copy(x, strides, weights, out, positions, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    program = tl.program_id(0)
    down, across = (positions + ROWS - 1) // ROWS, (width + COLUMNS - 1) // COLUMNS
    sample = (program // across // down).to(tl.int64)
    rows = ((program // across % down).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = ((program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < positions) & (columns < width)
    values = tl.load(x + sample * strides[0] + rows * strides[1] + columns * strides[2], inside)
    if weights is not None:
        values = widen(values)
        values = narrow(values * tl.load(weights + sample).to(values.dtype), out.dtype.element_ty)
    tl.store(out + (sample * positions + rows) * width + columns, values, inside)
