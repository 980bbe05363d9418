"""CSV, TSV and Parquet files as frames, with the rows numbered as a spreadsheet shows them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

import pandas as pd

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.labels import folded
from ndsgd_kernels.train.data.samples import some
from ndsgd_kernels.train.data.text import read_text
from ndsgd_kernels.train.files import reading

PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", *PARQUET)
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
SEPARATORS = ",;\t|"
# The header may stand this far down, below titles and comments.
HEAD_ROWS, HEAD_LETTERS = 30, 100_000
# Room for separators after the last column.
SPARE_COLUMNS = 8


class MissingColumn(InputError):
    def __init__(self, path: Path | str, column: str, columns: Iterable[str]) -> None:
        found = some([repr(str(name)[:40]) for name in columns], 30)
        super().__init__(f"{path} has no column named {column!r}, only {found}")
        self.column = column


def read_sheet(path: Path, wanted: Sequence[str], encodings: Sequence[str] = ()) -> pd.DataFrame:
    """The table in `path`, which must have the columns `wanted`, in any capitals.

    They get the names given. Cells of text files are strings without outer spaces, and
    `attrs["decimal"]` is the decimal mark that usually goes with the file's separator.
    """
    if path.suffix.lower() in WORKBOOKS:
        raise InputError(f"{path} is a workbook: save its sheet as CSV")
    with reading(path):
        if path.suffix.lower() in PARQUET:
            frame = pd.read_parquet(path).reset_index(drop=True).rename(columns=str)
        else:
            frame = _read_delimited(path, read_text(path, encodings), wanted)
    if not len(frame):
        raise InputError(f"{path} has no rows under its header")
    return with_columns(frame, wanted, path)


def with_columns(frame: pd.DataFrame, wanted: Sequence[str], path: Path | str) -> pd.DataFrame:
    """`frame` with the columns `wanted` spelled just so."""
    for name in (name for name in wanted if name not in frame.columns):
        alike = [column for column in frame.columns if folded(column) == folded(name)]
        if len(alike) != 1:
            raise MissingColumn(path, name, frame.columns)
        frame = frame.rename(columns={alike[0]: name})
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{path} has two columns named {twice!r}")
    return frame


def _read_delimited(path: Path, text: str, wanted: Sequence[str]) -> pd.DataFrame:
    separator, above, header = _find_header(text, wanted)
    width = len(header)

    def parse(quoting: Literal[0, 3]) -> pd.DataFrame:
        return pd.read_csv(
            io.StringIO(text, newline=None),
            sep=separator,
            names=range(width + SPARE_COLUMNS),
            skiprows=above + 1,
            index_col=False,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            quoting=quoting,
            low_memory=False,
        )

    frame = parse(csv.QUOTE_NONE if separator == "\t" and _is_unquoted(text) else csv.QUOTE_MINIMAL)
    frame = frame.apply(lambda cells: cells.str.strip()).set_axis(frame.index + above + 2)
    if (overflows := (frame.iloc[:, width:] != "").any(axis=1)).any():
        raise InputError(
            f"row {overflows.idxmax()} of {path} has more cells than the header's {width}: "
            f"put quotes around cells that contain {separator!r}"
        )
    frame = frame.iloc[:, :width]
    # Tables that were joined end to end repeat their header.
    frame = frame[(frame != "").any(axis=1) & (frame != header).any(axis=1)]
    frame.columns = [name or f"column {number}" for number, name in enumerate(header, 1)]
    frame.attrs["decimal"] = "," if separator == ";" else "."
    return frame


def _find_header(text: str, wanted: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator, the number of rows above the header, and the header's cells."""
    names, candidates = set(map(folded, wanted)), []
    for separator in SEPARATORS:
        head = io.StringIO(text[:HEAD_LETTERS], newline=None)
        rows = csv.reader(head, delimiter=separator, skipinitialspace=True)
        for above, row in enumerate(islice(rows, HEAD_ROWS)):
            found, filled = len(names & set(map(folded, row))), sum(map(bool, row))
            # A title may name a column too, but stands alone in its row.
            rank = (found, filled > 1, -above, filled)
            candidates.append((rank, separator, above, [cell.strip() for cell in row]))
    if not candidates:
        raise ValueError("it is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _is_unquoted(text: str) -> bool:
    """Whether quotes are ordinary letters in this TSV, where a stray one would swallow rows."""
    quoted = re.findall(r'(?<![^\t\r\n])"((?:[^"]|"")*+)("(?![^\t\r\n]))?', text)
    return any(not closing or ("\t" in cell and "\n" in cell) for cell, closing in quoted)
