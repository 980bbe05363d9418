"""A noise matrix, P[true class, given label], as NumPy or a spreadsheet saves it."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import ndsgd_kernels as nk
from ndsgd_kernels.train.data.cells import to_numbers
from ndsgd_kernels.train.data.labels import folded
from ndsgd_kernels.train.data.samples import some
from ndsgd_kernels.train.data.text import read_text
from ndsgd_kernels.train.files import reading

# How far from 1 a row of rounded shares may sum.
ROUNDING = 0.015


def read_matrix(path: Path, classes: list[str]) -> Tensor:
    """[K, K]. Where the file names its rows or columns, they are put in the order of `classes`."""
    with reading(path):
        if path.suffix.lower() == ".npy":
            matrix = np.load(path, allow_pickle=False).astype(np.float64)
        else:
            matrix = _from_text(read_text(path), classes)
        if matrix.shape != (len(classes),) * 2 or np.isnan(matrix).any():
            raise _misshapen(len(classes))
        sums = matrix.sum(1, keepdims=True)
        for whole in (1, 100):
            if np.allclose(sums, whole, ROUNDING) and not np.allclose(sums, 1, 1e-6):
                matrix = matrix / sums
        return nk.check_noise_matrix(torch.from_numpy(matrix))


def _misshapen(size: int) -> ValueError:
    return ValueError(
        f"it must hold {size} rows of {size} numbers such as 0.25, one for each class"
    )


def _from_text(text: str, classes: list[str]) -> np.ndarray:
    size = len(classes)
    rows = [_cells(line, size) for line in text.splitlines() if not line.startswith(("#", "sep="))]
    rows = [cells for cells in rows if cells]
    header = rows.pop(0)[-size:] if len(rows) == size + 1 else None
    if len(rows) != size or {len(cells) for cells in rows} not in ({size}, {size + 1}):
        raise _misshapen(size)
    numbers = pd.Series([cell.replace(",", ".") for cells in rows for cell in cells[-size:]])
    matrix = to_numbers(numbers, ".").reshape(size, size)
    names = [cells[0] for cells in rows] if len(rows[0]) > size else None
    # Names along one side stand for both.
    down, across = (_order(side or header or names, classes) for side in (names, header))
    return matrix[down][:, across]


def _cells(line: str, size: int) -> list[str]:
    """The filled cells, split at the first separator that gives a row's worth; else none."""
    for separator in ";\t, ":
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        filled = [cell.strip() for cell in cells if cell.strip()]
        if size <= len(filled) <= size + 1:
            return filled
    return []


def _order(names: list[str] | None, classes: list[str]) -> list[int]:
    """The place of each class among `names`."""
    if names is None:
        return list(range(len(classes)))
    for spell in (str, folded):
        found, wanted = list(map(spell, names)), list(map(spell, classes))
        if sorted(found) == sorted(wanted):
            return [found.index(name) for name in wanted]
    # pandas numbers the rows and columns of a bare matrix.
    if names == [str(number) for number in range(len(classes))]:
        return list(range(len(classes)))
    raise ValueError(f"it names the classes {some(names)}, but the data has {some(classes)}")
