import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import (
    cdiv,
    launch,
    round_up,
    splits_to_fill,
    strides,
)
from ndsgd_kernels.backends.triton.numerics import widen
from ndsgd_kernels.backends.triton.tiles import fitted
from ndsgd_kernels.common.precision import accumulator

LEAST_SPAN = 2048  # positions; shorter splits would not repay the two sums that join them


def affine_sample_grads(
    x: Tensor, g: Tensor, mean: Tensor | None, rstd: Tensor | None
) -> tuple[Tensor, Tensor]:
    batch, positions, channels = x.shape
    layout = "channels_first" if g.stride(1) == 1 and positions > 1 else "channels_last"
    tile = fitted(f"affine.{layout}", ROWS=positions)
    programs = batch * cdiv(channels, tile["COLUMNS"])
    splits = splits_to_fill(x.device, programs, positions // LEAST_SPAN)
    span = round_up(cdiv(positions, splits), tile["ROWS"])
    dweight = x.new_empty(batch * splits, channels, dtype=accumulator(x.dtype))
    dbias = torch.empty_like(dweight)
    inputs = (
        *_strided(x, batch),
        *_strided(g, batch),
        *_strided(mean, batch),
        *_strided(rstd, batch),
    )
    arguments = *inputs, dweight, dbias, positions, channels, splits, span
    launch(_affine, programs * splits, x.device, *arguments, **tile)
    if splits == 1:
        return dweight, dbias
    return dweight.view(batch, splits, -1).sum(1), dbias.view(batch, splits, -1).sum(1)


def _strided(
    tensor: Tensor | None, batch: int
) -> tuple[Tensor | None, int, int | None, int | None]:
    """The tensor and its strides, with None for a position or channel axis that broadcasts."""
    if tensor is None:
        return None, 0, None, None
    (samples, positions, channels), (sample, position, channel) = tensor.shape, strides(tensor)
    return (
        tensor,
        sample if samples == batch else 0,
        position if positions != 1 else None,
        channel if channels != 1 else None,
    )


@triton.jit
def _load(pointer, position_stride, channel_stride, rows, columns, in_rows, in_columns):
    """A block that keeps the axes along which the tensor varies."""
    pointer += tl.zeros((1, 1), tl.int32)
    inside = tl.full((1, 1), True, tl.int1)
    if position_stride is not None:
        pointer += rows * position_stride
        inside &= in_rows
    if channel_stride is not None:
        pointer += columns * channel_stride
        inside &= in_columns
    return widen(tl.load(pointer, inside, 0.0))


@triton.jit(do_not_specialize=["splits", "mean", "mean_sample", "rstd", "rstd_sample"])
def _affine(
    x,
    x_sample,
    x_position,
    x_channel,
    g,
    g_sample,
    g_position,
    g_channel,
    mean,
    mean_sample,
    mean_position,
    mean_channel,
    rstd,
    rstd_sample,
    rstd_position,
    rstd_channel,
    dweight,
    dbias,
    positions,
    channels,
    splits,
    span,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program, across = tl.program_id(0), (channels + COLUMNS - 1) // COLUMNS
    part = (program // across).to(tl.int64)
    sample, begin = part // splits, part % splits * span
    channel = (program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    columns = channel[None, :]
    of_weight = tl.zeros((ROWS, COLUMNS), dweight.dtype.element_ty)
    of_bias = tl.zeros((ROWS, COLUMNS), dweight.dtype.element_ty)
    for start in range(begin, tl.minimum(begin + span, positions), ROWS):
        rows = (start + tl.arange(0, ROWS).to(tl.int64))[:, None]
        block = rows, columns, rows < positions, columns < channels
        values = _load(x + sample * x_sample, x_position, x_channel, *block)
        grad = _load(g + sample * g_sample, g_position, g_channel, *block)
        if mean is not None:
            values -= _load(mean + sample * mean_sample, mean_position, mean_channel, *block)
        if rstd is not None:
            values *= _load(rstd + sample * rstd_sample, rstd_position, rstd_channel, *block)
        of_weight += tl.where(rows < positions, grad * values, 0)
        of_bias += tl.where(rows < positions, grad, 0)
    tl.store(dweight + part * channels + channel, tl.sum(of_weight, 0), channel < channels)
    tl.store(dbias + part * channels + channel, tl.sum(of_bias, 0), channel < channels)
