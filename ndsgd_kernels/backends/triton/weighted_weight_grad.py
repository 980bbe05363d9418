from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton import tuning
from ndsgd_kernels.backends.triton.copies import row_major
from ndsgd_kernels.backends.triton.launch import cdiv, launch, power_of_two, splits_to_fill
from ndsgd_kernels.backends.triton.layer import Layer, like_layers, linear, locate, vector_width
from ndsgd_kernels.backends.triton.numerics import accumulator, dot, narrow, widen
from ndsgd_kernels.backends.triton.tiles import fitted, for_dtype
from ndsgd_kernels.common import precision
from ndsgd_kernels.common.scaled_products import CUBLAS_WIDTH

LEAST_STEPS = 8  # for each split of the rows
COPY_BYTES = 256 << 20  # of the scaled copies that one launch makes


def weighted_weight_grad(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    return _like_layers_grads([a], [g], weights.contiguous())[0]


def grouped_weight_grads(
    inputs: list[Tensor], grads: list[Tensor], weights: Tensor
) -> list[Tensor]:
    totals: dict[int, Tensor] = {}
    weights = weights.contiguous()
    for places in like_layers(inputs, grads):
        some = _like_layers_grads([inputs[i] for i in places], [grads[i] for i in places], weights)
        totals.update(zip(places, some, strict=True))
    return [totals[place] for place in range(len(inputs))]


def _like_layers_grads(inputs: list[Tensor], grads: list[Tensor], weights: Tensor) -> list[Tensor]:
    """cuBLAS takes large bfloat16 products only, with a scaled copy of the narrower operand.

    In float16 that copy could underflow, and in float32 cuBLAS would obey the TF32 flags.
    """
    first, m, n = inputs[0], inputs[0].shape[2], grads[0].shape[2]
    if first.dtype != torch.bfloat16 or min(m, n) < CUBLAS_WIDTH:
        return [_fused(a, g, weights) for a, g in zip(inputs, grads, strict=True)]
    narrower, wider = (inputs, grads) if m <= n else (grads, inputs)
    rows, step = first.shape[0] * first.shape[1], max(1, COPY_BYTES // max(1, narrower[0].nbytes))
    totals = []
    for start in range(0, len(inputs), step):
        some = narrower[start : start + step]
        scaled = row_major(some, min(m, n), weights).view(len(some), rows, min(m, n))
        for copy, other in zip(scaled.mT if m <= n else scaled, wider[start:], strict=False):
            other = other.reshape(rows, max(m, n))
            factors = (copy, other) if m <= n else (other.T, copy)
            totals.append(torch.mm(*factors, out=first.new_empty(m, n)))  # `out` stops autocast
    return totals


def _fused(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    (_, positions, m), n = a.shape, g.shape[2]
    layer = linear(a, g)
    run = partial(_fused_by, layer, weights)
    # Half types reach the tensor cores as they are if a block of rows has only one weight.
    if a.itemsize != 2 or positions < 16:
        name = for_dtype("outer", precision.accumulator(a.dtype))
    elif positions * m * n < tuning.LEAST_WORK:
        name = "outer.16.small"
    else:
        problem = "weighted", a.dtype, power_of_two(positions), m, n
        name = tuning.choose(["outer.16", "outer.16.small"], problem, a.device, run)
    total = run(name)
    return (
        total
        if total.shape == (m, n)
        else total[:m, :n].clone(memory_format=torch.contiguous_format)
    )


def _fused_by(layer: Layer, weights: Tensor, name: str) -> Tensor:
    x, m, n, batch = layer.x, layer.inputs, layer.outputs, weights.shape[0]
    by_sample = name.startswith("outer.16")
    if by_sample:
        tile = fitted(name, ROWS=m, COLUMNS=n, DEPTH=layer.positions)
        steps = batch * cdiv(layer.positions, tile["DEPTH"])
    else:
        tile = fitted(name, ROWS=m, COLUMNS=n)
        steps = cdiv(batch * layer.positions, tile["DEPTH"])
    tiles = cdiv(m, tile["ROWS"]) * cdiv(n, tile["COLUMNS"])
    # The dtype of the parts depends on the layer alone, so a new batch size compiles nothing.
    most = splits_to_fill(x.device, tiles, 1 << 16, per_processor=2)
    splits = max(1, min(most, steps // LEAST_STEPS))
    out = x.new_empty(splits, m, n, dtype=precision.accumulator(x.dtype) if most > 1 else x.dtype)
    arguments = layer, weights, out, batch, steps, splits, vector_width(layer), by_sample
    launch(_weighted_weight_grad, splits * tiles, x.device, *arguments, **tile)
    return (out.sum(0) if splits > 1 else out.squeeze_(0)).to(x.dtype)


@triton.jit(
    do_not_specialize=["batch", "steps", "splits"], do_not_specialize_on_alignment=["weights"]
)
def _weighted_weight_grad(
    layer,
    weights,
    out,
    batch,
    steps,
    splits,
    VECTOR: tl.constexpr,
    BY_SAMPLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    program = tl.program_id(0)
    _, layer = locate(layer, None, program, VECTOR)
    down, across = (layer.inputs + ROWS - 1) // ROWS, (layer.outputs + COLUMNS - 1) // COLUMNS
    rows = program % down * ROWS + tl.arange(0, ROWS)
    columns = program // down % across * COLUMNS + tl.arange(0, COLUMNS)
    in_rows, in_columns = rows < layer.inputs, columns < layer.outputs
    split = program // (down * across)
    total = tl.zeros((ROWS, COLUMNS), accumulator(layer.x.dtype.element_ty))
    for step in range(split, steps, splits):
        if BY_SAMPLE:
            blocks = (layer.positions + DEPTH - 1) // DEPTH
            sample = tl.cast(step // blocks, tl.int64)
            position = (step % blocks * DEPTH + tl.arange(0, DEPTH)).to(tl.int64)
            inside = position < layer.positions
        else:
            first = tl.cast(step, tl.int64) * DEPTH
            ahead = (first % layer.positions).to(tl.int32) + tl.arange(0, DEPTH)
            sample = first // layer.positions + ahead // layer.positions
            position = (ahead % layer.positions).to(tl.int64)
            inside = sample < batch
        x = layer.x + sample * layer.x_sample_stride + position * layer.x_position_stride
        g = layer.g + sample * layer.g_sample_stride + position * layer.g_position_stride
        left = tl.load(x[None, :] + rows[:, None], inside[None, :] & in_rows[:, None], 0.0)
        right = tl.load(g[:, None] + columns[None, :], inside[:, None] & in_columns[None, :], 0.0)
        weight = tl.load(weights + sample, sample < batch, 0.0).to(total.dtype)
        if BY_SAMPLE:
            total += weight * dot(left, right, tl.zeros_like(total))
        else:
            total = dot(widen(left) * weight[None, :], widen(right), total)
    place = (split.to(tl.int64) * layer.inputs + rows[:, None]) * layer.outputs + columns[None, :]
    result = narrow(total, out.dtype.element_ty)
    tl.store(out + place, result, in_rows[:, None] & in_columns[None, :])
