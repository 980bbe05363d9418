import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.copies import channels_last
from ndsgd_kernels.backends.triton.launch import cdiv, launch, strides
from ndsgd_kernels.backends.triton.numerics import (
    INF,
    accumulator,
    dot,
    narrow,
    tile_squares,
    widen,
)
from ndsgd_kernels.backends.triton.tiles import fitted


def embedding_squared_norms(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    (batch, positions, width), g = g.shape, channels_last(g)
    tile = fitted("embedding", COLUMNS=width)
    across = cdiv(width, tile["COLUMNS"])
    out = g.new_empty(batch, across, dtype=torch.float64)
    ids, order = ids.contiguous().sort(dim=1, stable=True)
    arguments = ids, order, g, *strides(g)[:2], out, positions, width, padding_idx
    launch(_embedding_squared_norms, batch * across, g.device, *arguments, **tile)
    return out.sum(1)


@triton.jit(do_not_specialize=["positions", "padding"])
def _embedding_squared_norms(
    ids,
    order,
    g,
    sample_stride,
    position_stride,
    out,
    positions,
    width,
    padding,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Walks a sample's positions in the order of their ids, summing each run of equal ones."""
    program, across = tl.program_id(0), (width + COLUMNS - 1) // COLUMNS
    sample = (program // across).to(tl.int64)
    columns = (program % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    ids += sample * positions
    order += sample * positions
    g += sample * sample_stride + columns
    row = tl.arange(0, ROWS)
    total = tl.zeros((), tl.float64)
    carried = tl.zeros((COLUMNS,), accumulator(g.dtype.element_ty))  # the run that is still open
    for start in range(0, positions, ROWS):
        place = start + row
        inside = place < positions
        token = tl.load(ids + place, inside, 0)
        following = tl.load(ids + place + 1, place + 1 < positions, 0)
        ends = (inside & ((following != token) | (place + 1 == positions)))[:, None]
        counts = inside & ((token != padding) | (padding == -1))
        rows = g + tl.load(order + place, inside, 0)[:, None] * position_stride
        grad = tl.load(rows, counts[:, None] & (columns < width), 0.0)
        # The product below would turn an infinity into NaN, so those go round it.
        finite = tl.abs(widen(grad)) < INF
        same = narrow((token[:, None] == token[None, :]).to(tl.float32), grad.dtype)
        continues = token == tl.load(ids + start)
        sums = tl.where(continues[:, None], carried[None, :], 0)
        sums = dot(same, tl.where(finite, grad, tl.zeros_like(grad)), sums)
        total += tile_squares(tl.where(finite, tl.where(ends, sums, 0), widen(grad)))
        carried = tl.sum(tl.where((row == ROWS - 1)[:, None] & ~ends, sums, 0), 0)
    tl.store(out + program, total)
