"""Decides what each column of a table holds, and reads it so."""

import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.arrays import to_inputs
from ndsgd_kernels.train.data.cells import (
    DATE_FORMATS,
    DECIMAL_MARKS,
    best_spellings,
    is_missing,
    to_numbers,
)
from ndsgd_kernels.train.data.images import SUFFIXES, survey
from ndsgd_kernels.train.data.labels import folded
from ndsgd_kernels.train.data.samples import Column, Kind, Notes, digests, objects
from ndsgd_kernels.train.files import reading

# A column is of a kind if this share of its filled cells is.
MOSTLY = 0.8
# A kind shows in this many cells; a table of millions need not be parsed in five ways.
PROBED = 1000
# Cells this long on average are sentences, however often they repeat.
SENTENCE = 30
ID_NAME = re.compile(r"(^|[\W_])(id|index|idx|no|nr|row|key)$|^(#|column 1|unnamed: 0)$", re.I)


def as_strings(cells: pd.Series) -> pd.Series:
    """Parquet's typed cells as a CSV would hold them."""
    if isinstance(cells.dtype, pd.StringDtype):
        return cells.fillna("").str.strip()
    return cells.astype(object).where(cells.notna(), "").astype(str).str.strip()


def plain_numbers(cells: pd.Series) -> pd.Series:
    """The cells as floats if all are plainly written ones, which spares them the slower parsing."""
    try:
        return cells.where(cells != "").astype(np.float64)
    except ValueError:
        return cells


def _is_typed_number(cells: pd.Series) -> bool:
    return cells.dtype.kind in "iuf"


def kind_of(cells: pd.Series) -> Kind | None:
    """What the cells hold; None if they are identifiers or nothing that a model could use."""
    if _is_typed_number(cells):
        return "number"
    if isinstance(first := next(iter(cells.dropna()), ""), np.ndarray | dict | bytes):
        return "array" if isinstance(first, np.ndarray) and first.dtype.kind in "uif" else None
    strings = as_strings(cells)
    filled = strings[~is_missing(strings)]
    if filled.empty:
        return "category"
    probe = filled.iloc[:: 1 + len(filled) // PROBED]
    if probe.str.lower().str.endswith(tuple(SUFFIXES)).mean() >= MOSTLY:
        return None if probe.str.contains("://").any() else "images"
    if any(best_spellings(probe, kinds)[1] >= MOSTLY for kinds in (DECIMAL_MARKS, DATE_FORMATS)):
        return "number"
    distinct = filled.nunique()
    if (probe.str.fullmatch(r"[!-~]+") & probe.str.contains("[0-9]")).mean() >= MOSTLY:
        return None if distinct > len(filled) / 2 else "category"
    repeats = distinct <= max(len(filled) / 10, min(30, len(filled) / 2))
    return "category" if repeats and probe.str.len().mean() < SENTENCE else "text"


def is_numbering(column: Column) -> bool:
    """Whether it only counts the rows, which would leak the order in which they were labelled."""
    values = column.values
    if column.kind != "number" or column.spelling in DATE_FORMATS or (values % 1 != 0).any():
        return False
    is_named = ID_NAME.search(column.name) or re.search("[a-z]I[dD]$", column.name)
    is_unique = len(np.unique(values)) > MOSTLY * len(values)
    return bool(is_unique and (is_named or np.ptp(values) == len(values) - 1))


def read_column(
    name: str, cells: pd.Series, kind: Kind, spelling: str, folder: Path, notes: Notes
) -> Column:
    """`cells` is indexed by the samples' ids. `spelling` decides where numbers fit several.

    Image paths start from `folder`, and one that cannot be read gives None.
    """
    if kind == "array":
        with reading(f"the lists in column {name!r}"):
            return Column(name, kind, to_inputs(np.stack(cells.tolist()), f"column {name!r}"))
    if kind == "number" and _is_typed_number(cells):
        values = cells.to_numpy(np.float64, na_value=np.nan)
        return Column(name, kind, np.where(np.isfinite(values), values, np.nan), ".")
    cells = as_strings(cells)
    if kind == "number":
        return _number_column(name, cells, spelling, notes)
    if kind == "images":
        files = [folder / cell.replace("\\", "/") for cell in cells]
        return Column(name, kind, objects(survey(files, notes)))
    codes, distinct = pd.factorize(cells)
    if kind == "text":
        values = objects(unicodedata.normalize("NFKC", cell) for cell in distinct)
    else:
        # pandas writes the code 7 as 7.0 in a column with gaps.
        names = objects(re.sub(r"^([0-9]+)\.0$", r"\1", folded(cell)) for cell in distinct)
        values = np.where(is_missing(pd.Series(distinct)), "", names)
    return Column(name, kind, values[codes])


def _number_column(name: str, cells: pd.Series, preferred: str, notes: Notes) -> Column:
    fitting, share = best_spellings(cells, DECIMAL_MARKS)
    if share < MOSTLY:
        dates, date_share = best_spellings(cells, DATE_FORMATS)
        fitting = dates if date_share > share or preferred in dates else fitting
    if fitting == list(DATE_FORMATS[1:3]) and preferred not in fitting:
        raise InputError(
            f"dates such as {cells.max()} in column {name!r} may have the day or the month first: "
            "write them as 2024-12-31, or leave the column out with --ignore"
        )
    spelling = preferred if preferred in fitting else fitting[0]
    values = to_numbers(cells, spelling)
    odd = cells[np.isnan(values) & ~is_missing(cells)]
    examples = (f"{cell[:40]!r} in row {row}" for row, cell in odd.items())
    notes.skip(f"cells of {name!r} that hold no number", examples)
    return Column(name, "number", values, spelling)


def cell_digests(cells: pd.Series, decimal: str) -> np.ndarray:
    """64 bits for each cell, which stay the same when a spreadsheet respells its number."""
    if isinstance(next(iter(cells), None), np.ndarray):
        return digests(np.asarray(cell).tobytes() for cell in cells)
    if _is_typed_number(cells):
        return cells.to_numpy(np.float64, na_value=np.nan)
    codes, distinct = pd.factorize(as_strings(cells))
    short = pd.Series(distinct).where(distinct.str.len() < SENTENCE, "")
    marks, _ = best_spellings(short[:: 1 + len(short) // PROBED], DECIMAL_MARKS)
    numbers = to_numbers(short, decimal if decimal in marks else marks[0])
    words = np.isnan(numbers) & (distinct != "")
    numbers.view(np.int64)[words] = digests(distinct[words].tolist())
    return numbers[codes]
