import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.copies import row_major
from ndsgd_kernels.backends.triton.launch import cdiv, launch, splits_to_fill
from ndsgd_kernels.backends.triton.layer import linear, vector_width, vectorised
from ndsgd_kernels.backends.triton.numerics import accumulator, dot, narrow, widen
from ndsgd_kernels.backends.triton.tiles import fitted, for_dtype
from ndsgd_kernels.common import precision

CUBLAS_WIDTH = 512  # from which the product outweighs the scaled copy that cuBLAS needs
LEAST_STEPS = 8  # for each split of the rows


def weighted_weight_grad(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    """cuBLAS takes large bfloat16 products only.

    In float16 the scaled copy could underflow, and in float32 cuBLAS would obey the TF32 flags.
    """
    weights = weights.contiguous()
    (batch, positions, m), n = a.shape, g.shape[2]
    if a.dtype == torch.bfloat16 and min(m, n) >= CUBLAS_WIDTH:
        a, g = (row_major(a, weights), g) if m <= n else (a, row_major(g, weights))
        return torch.mm(a.flatten(0, 1).T, g.flatten(0, 1), out=a.new_empty(m, n))  # no autocast

    # Half types reach the tensor cores as they are if a block of rows has only one weight.
    by_sample = a.itemsize == 2 and positions >= 16
    if by_sample:
        tile = fitted("outer.16", ROWS=m, COLUMNS=n, DEPTH=positions)
        steps = batch * cdiv(positions, tile["DEPTH"])
    else:
        tile = fitted(for_dtype("outer", precision.accumulator(a.dtype)), ROWS=m, COLUMNS=n)
        steps = cdiv(batch * positions, tile["DEPTH"])
    tiles = cdiv(m, tile["ROWS"]) * cdiv(n, tile["COLUMNS"])
    # The dtype of the parts depends on the layer alone, so a new batch size compiles nothing.
    most = splits_to_fill(a.device, tiles, 1 << 16, per_processor=2)
    splits = max(1, min(most, steps // LEAST_STEPS))
    out = a.new_empty(splits, m, n, dtype=precision.accumulator(a.dtype) if most > 1 else a.dtype)
    layer = linear(a, g)
    arguments = layer, weights, out, batch, steps, splits, vector_width(layer), by_sample
    launch(_weighted_weight_grad, splits * tiles, a.device, *arguments, **tile)
    return (out.sum(0) if splits > 1 else out.squeeze_(0)).to(a.dtype)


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
    program, layer = tl.program_id(0), vectorised(layer, VECTOR)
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
