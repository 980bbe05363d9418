import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import cdiv, launch
from ndsgd_kernels.backends.triton.layer import Layers, like_layers, linear, locate, vector_width
from ndsgd_kernels.backends.triton.numerics import row_squares, widen
from ndsgd_kernels.backends.triton.products import layer_squares
from ndsgd_kernels.backends.triton.table import address_table
from ndsgd_kernels.backends.triton.tiles import TILES


def outer_squared_norms(a: Tensor, g: Tensor) -> Tensor:
    return _like_layers_squares([a], [g])


def grouped_squared_norms(inputs: list[Tensor], grads: list[Tensor]) -> Tensor:
    parts = [
        _like_layers_squares([inputs[i] for i in places], [grads[i] for i in places])
        for places in like_layers(inputs, grads)
    ]
    return torch.stack(parts).sum(0) if len(parts) > 1 else parts[0]


def _like_layers_squares(inputs: list[Tensor], grads: list[Tensor]) -> Tensor:
    layer, number, batch = linear(inputs[0], grads[0]), len(inputs), inputs[0].shape[0]
    if layer.positions != 1:
        return layer_squares(Layers(layer, (), number, address_table(batch, inputs, grads)))
    tile = TILES["row_products"]
    blocks = cdiv(batch, tile["ROWS"])
    out = layer.x.new_empty(number, batch, dtype=torch.float64)
    arguments = layer, address_table(blocks, inputs, grads), out, batch, vector_width(layer)
    launch(_row_products, number * blocks, out.device, *arguments, **tile)
    return out.sum(0) if number > 1 else out.squeeze_(0)


@triton.jit(do_not_specialize=["batch"])
def _row_products(
    layer, table, out, batch, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    program = tl.program_id(0)
    block, layer = locate(layer, table, program, VECTOR)
    out += (program // tl.cdiv(batch, ROWS)).to(tl.int64) * batch
    samples = block * ROWS + tl.arange(0, ROWS)
    inside = samples < batch
    of_x = _squares(layer.x + samples * layer.x_sample_stride, inside, layer.inputs, COLUMNS)
    of_g = _squares(layer.g + samples * layer.g_sample_stride, inside, layer.outputs, COLUMNS)
    tl.store(out + samples, of_x * of_g, inside)


@triton.jit
def _squares(rows, inside, width, COLUMNS: tl.constexpr):
    total = tl.zeros(rows.shape, tl.float64)
    for start in range(0, width, COLUMNS):
        columns = (start + tl.arange(0, COLUMNS))[None, :]
        values = tl.load(rows[:, None] + columns, inside[:, None] & (columns < width), 0.0)
        total += row_squares(widen(values))
    return total
