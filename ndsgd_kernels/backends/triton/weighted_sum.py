import itertools

import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import cdiv, launch
from ndsgd_kernels.backends.triton.matrices import matrices
from ndsgd_kernels.backends.triton.numerics import accumulator, narrow, widen
from ndsgd_kernels.backends.triton.philox import gaussian_at
from ndsgd_kernels.backends.triton.table import DTYPES, as_pointer, find_row, swap_index, tables
from ndsgd_kernels.backends.triton.tiles import TILES
from ndsgd_kernels.common.results import empty_sums

WIDE = 1 << 19  # columns from which the wide tile has enough programs to fill a GPU
TINY = tl.constexpr(2.0**-64)


def weighted_sum(
    grads: list[Tensor], weights: Tensor, std: float = 0.0, state: Tensor | None = None
) -> list[Tensor]:
    """With `state`, the sums also get std·z, with z counted through them in their order."""
    sums = empty_sums(grads)
    offsets = [0, *itertools.accumulate(map(Tensor.numel, sums))]
    arguments = (
        weights.contiguous(),
        len(weights),
        std,
        state if state is None else state.contiguous(),
    )
    for (dtype, vector), group in matrices(grads).items():
        rows, columns = [], sum(width for _, _, width, *_ in group)
        tile = TILES["sum.wide" if columns >= WIDE else "sum.narrow"]
        for place, address, width, stride, swap, _ in group:
            source = address, width // vector, stride // vector, *swap
            rows.append(
                (cdiv(width, tile["COLUMNS"]), *source, sums[place].data_ptr(), offsets[place])
            )
        constants = {"DTYPE": DTYPES[dtype], "VECTOR": vector, **tile}
        for programs, table in tables(rows):
            launch(_weighted_sum, programs, weights.device, table, *arguments, **constants)
    return sums


@triton.jit(do_not_specialize=["batch"], do_not_specialize_on_alignment=["weights", "state"])
def _weighted_sum(
    table,
    weights,
    batch,
    std: tl.float64,
    state,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    # Backwards, because the pass that found the norms left its last columns in the cache.
    row = find_row(table, tl.num_programs(0) - 1 - tl.program_id(0))
    program, address, width, stride, swap_rows, swap_columns, out_address, offset = row
    columns = program.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    in_row = columns < width * VECTOR
    grads = as_pointer(address, DTYPE, VECTOR > 1) + columns[None, :]
    totals = tl.zeros((ROWS, COLUMNS), accumulator(DTYPE))
    for start in range(0, batch, ROWS):
        samples = (start + tl.arange(0, ROWS).to(tl.int64))[:, None]
        inside = (samples < batch) & in_row[None, :]
        values = widen(tl.load(grads + samples * (stride * VECTOR), inside, 0.0))
        weight = tl.load(weights + samples, samples < batch, 0.0)
        if weight.dtype == tl.float64 and tl.float64 != DTYPE:
            # The weight of a huge gradient is below float32's range: apply it in two steps.
            tiny = tl.abs(weight) < TINY
            values *= tl.where(tiny, TINY, 1.0)
            weight = tl.where(tiny, weight * (1 / TINY), weight)
        totals += values * weight.to(totals.dtype)
    total = tl.sum(totals, 0)
    if swap_rows > 1:
        columns = swap_index(columns, swap_columns, swap_rows)
    if state is not None:
        total += tl.full((), std, tl.float64).to(total.dtype) * gaussian_at(offset + columns, state)
    tl.store(as_pointer(out_address, DTYPE, False) + columns, narrow(total, DTYPE), in_row)
