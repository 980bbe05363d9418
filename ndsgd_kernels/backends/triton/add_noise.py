from collections import defaultdict

import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.layout import in_place
from ndsgd_kernels.backends.triton.launch import cdiv, launch
from ndsgd_kernels.backends.triton.numerics import narrow, widen
from ndsgd_kernels.backends.triton.philox import BLOCK, gaussian_blocks
from ndsgd_kernels.backends.triton.table import (
    DTYPES,
    as_float,
    as_pointer,
    find_row,
    float_fields,
    swap_index,
    tables,
)
from ndsgd_kernels.backends.triton.tiles import TILES


def add_noise(
    tensors: list[Tensor],
    scales: list[float],
    stds: list[float],
    offsets: list[int],
    state: Tensor,
    strength: Tensor | None = None,
) -> None:
    tile, state, groups = TILES["noise"], state.contiguous(), defaultdict(list)
    block_size = BLOCK.value
    with in_place(tensors) as targets:
        for (target, swap), scale, std, offset in zip(targets, scales, stds, offsets, strict=True):
            count, (block, skipped) = target.numel(), divmod(offset, block_size)
            programs = cdiv(skipped + count, tile["BLOCKS"] * block_size)
            floats = *float_fields(scale), *float_fields(std)
            row = programs, target.data_ptr(), count, *swap, block, skipped, *floats
            groups[target.dtype].append(row)
        for dtype, rows in groups.items():
            for programs, table in tables(rows):
                launch(
                    _add_noise,
                    programs,
                    state.device,
                    table,
                    state,
                    strength,
                    DTYPES[dtype],
                    **tile,
                )


@triton.jit(do_not_specialize_on_alignment=["state", "strength"])
def _add_noise(table, state, strength, DTYPE: tl.constexpr, BLOCKS: tl.constexpr):
    row = find_row(table, tl.program_id(0))
    program, address, count, swap_rows, swap_columns, first_block, skipped = row[:7]
    scale, std = as_float(row[7], row[8]), as_float(row[9], row[10])
    if strength is not None:
        std *= tl.load(strength)
    if (std == 0) & (scale == 1):
        return
    block = program.to(tl.int64) * BLOCKS
    index = block * BLOCK - skipped + tl.arange(0, BLOCKS * BLOCK)
    inside = (index >= 0) & (index < count)
    if swap_rows > 1:
        index = swap_index(index, swap_rows, swap_columns)
    elements = as_pointer(address, DTYPE, False) + index
    values = widen(tl.load(elements, inside))
    values *= scale.to(values.dtype)
    if std != 0:
        values += std.to(values.dtype) * gaussian_blocks(first_block + block, state, BLOCKS)
    tl.store(elements, narrow(values, DTYPE), inside)
