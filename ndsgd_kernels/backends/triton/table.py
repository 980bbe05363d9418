"""Lets one launch serve many tensors, through a table of integers among the kernel's arguments.

A table in device memory would need a copy from the host, which a CUDA graph cannot own.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import repeat

import torch
import triton
import triton.language as tl
from torch import Tensor

DTYPES = {
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
}
FEW_ROWS, MOST_ROWS = 2, 32
# Triton compiles anew when an integer in a tuple changes width, equals 1 or stops dividing by 16.
# Stored as MARK + 2·value + 1, none ever does.
MARK = tl.constexpr(1 << 62)

Row = tuple[int, ...]
Table = tuple[Row, ...]


def tables(rows: Sequence[Row], few: int = FEW_ROWS) -> Iterator[tuple[int, Table]]:
    """(programs, table) for each launch. A row is (its programs, *fields), all in [0, 2⁶¹)."""
    length = few if len(rows) <= few else MOST_ROWS
    mark = MARK.value + 1
    for start in range(0, len(rows), length):
        table, first = [], 0
        for programs, *fields in rows[start : start + length]:
            table.append((mark + 2 * first, *[mark + 2 * field for field in fields]))
            first += programs
        unreached = (mark + 2 * first, *table[0][1:])
        yield first, (*table, *[unreached] * (length - len(table)))


def address_table(units: int, *columns: Sequence[Tensor]) -> Table | None:
    """For up to MOST_ROWS like tensors in each column, with `units` of work in each row.

    A lone row needs no table: the kernel takes those tensors as they are.
    """
    if len(columns[0]) == 1:
        return None
    rows = zip(repeat(units), *(map(Tensor.data_ptr, column) for column in columns), strict=False)
    return next(tables(list(rows), few=0))[1]


def float_fields(value: float) -> tuple[int, int]:
    """A float64 as two fields, for `as_float`."""
    return struct.unpack("<II", struct.pack("<d", value))


@triton.jit
def find_row(table, program):
    """The row that holds `program`: (its place among the row's programs, *fields)."""
    row, marked = table[0], 2 * program.to(tl.int64) + 1 + MARK
    for i in tl.static_range(1, len(table)):
        if table[i][0] <= marked:
            row = table[i]
    fields = (program - ((row[0] - MARK) >> 1).to(tl.int32),)
    for i in tl.static_range(1, len(row)):
        fields += ((row[i] - MARK) >> 1,)
    return fields


@triton.jit
def as_float(low, high):
    return (high << 32 | low).to(tl.float64, bitcast=True)


@triton.jit
def as_pointer(address, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = address.to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def swap_index(index, rows, columns):
    """Where element `index` of [..., rows, columns] lies in [..., columns, rows]."""
    row = index // columns
    return (row - row % rows) * columns + (index - row * columns) * rows + row % rows
