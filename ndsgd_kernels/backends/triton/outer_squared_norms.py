import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import cdiv, launch
from ndsgd_kernels.backends.triton.layer import linear
from ndsgd_kernels.backends.triton.numerics import row_squares, widen
from ndsgd_kernels.backends.triton.products import layer_squares
from ndsgd_kernels.backends.triton.tiles import TILES
from ndsgd_kernels.common.results import empty_squared_norms


def outer_squared_norms(a: Tensor, g: Tensor) -> Tensor:
    layer = linear(a, g)
    if layer.positions != 1:
        return layer_squares(layer, ())
    batch, tile = a.shape[0], TILES["row_products"]
    out = empty_squared_norms(a)
    launch(_row_products, cdiv(batch, tile["ROWS"]), a.device, layer, out, batch, **tile)
    return out


@triton.jit(do_not_specialize=["batch"])
def _row_products(layer, out, batch, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    samples = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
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
