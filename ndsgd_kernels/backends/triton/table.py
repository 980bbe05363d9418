"""Lets one launch serve many tensors, through a table of integers among the kernel's arguments.

A table in device memory would need a copy from the host, which a CUDA graph cannot own.
"""

import functools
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

Row = tuple[int, ...]


class Table(tuple[Row, ...]):
    """Rows of (first program, *fields), which reach the kernel as 64-bit integers."""

    def placeholder(self) -> tuple[Row, ...]:
        """What the kernel is compiled with: Triton specialises on small and on round integers."""
        return (((1 << 62) + 1,) * len(self[0]),) * len(self)


def tables(rows: Sequence[Row], few: int = FEW_ROWS) -> Iterator[tuple[int, Table]]:
    """(programs, table) for each launch. A row is (its programs, *fields), all in [0, 2⁶³)."""
    length = few if len(rows) <= few else MOST_ROWS
    for start in range(0, len(rows), length):
        table, first = [], 0
        for row in rows[start : start + length]:
            table.append((first, *row[1:]))
            first += row[0]
        unreached = (first, *rows[0][1:])
        yield first, Table(table + [unreached] * (length - len(table)))


def address_table(units: int, *columns: Sequence[Tensor]) -> Table | None:
    """For up to MOST_ROWS like tensors in each column, with `units` of work in each row.

    A lone row needs no table: the kernel takes those tensors as they are.
    """
    if len(columns[0]) == 1:
        return None
    rows = zip(repeat(units), *(map(Tensor.data_ptr, column) for column in columns), strict=False)
    return next(tables(list(rows), few=0))[1]


@functools.lru_cache
def float_fields(value: float) -> tuple[int, int]:
    """A float64 as two fields, for `as_float`."""
    return struct.unpack("<II", struct.pack("<d", value))


@triton.jit
def find_row(table, program):
    """The row that holds `program`: (its place among the row's programs, *fields)."""
    row = table[0]
    for i in tl.static_range(1, len(table)):
        if table[i][0] <= program:
            row = table[i]
    fields = (program - tl.cast(row[0], tl.int32),)
    for i in tl.static_range(1, len(row)):
        fields += (tl.cast(row[i], tl.int64),)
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
