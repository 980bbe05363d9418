"""Reads unlabelled samples in the way that a trained model's own were read."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data import sheets
from ndsgd_kernels.train.data.arrays import array_samples, read_inputs, to_inputs
from ndsgd_kernels.train.data.cells import DATE_FORMATS, DECIMAL_MARKS, is_missing, to_numbers
from ndsgd_kernels.train.data.columns import as_strings, read_column
from ndsgd_kernels.train.data.folders import files_of_kind, list_files, read_files
from ndsgd_kernels.train.data.samples import Column, Notes, Samples, objects, some
from ndsgd_kernels.train.data.tables import table_samples
from ndsgd_kernels.train.data.text import text_samples
from ndsgd_kernels.train.encoding import Encoding, parts_of

WANTED = {"array": "an array, or one .npy or .npz file", "images": "image files", "text": "texts"}


def read_new(
    samples: Any,
    texts: str | Sequence[str] | None,
    encoding: Encoding,
    notes: Notes,
    encodings: Sequence[str] = (),
    images: Path | None = None,
) -> Samples:
    """`samples` and `texts` are as in `Classifier.probabilities`; the rest as in `Config`."""
    holds: str = encoding.get("holds") or encoding.get("kind", "array")
    if (samples is None) == (texts is None):
        raise InputError("give either samples or texts")
    if texts is not None:
        if holds != "text":
            raise InputError(f"the model takes {_wanted(encoding, holds)}, not texts alone")
        texts = [texts] if isinstance(texts, str) else list(texts)
        return text_samples(texts, objects(texts))
    is_tabular = "column" in parts_of(encoding)[0]
    if isinstance(samples, pd.DataFrame) and is_tabular:
        frame = sheets.with_columns(samples, _columns(encoding), "the frame")
        return _rows(frame, encoding, images or Path(), notes)
    samples = [samples] if isinstance(samples, str | PathLike) else samples
    if not isinstance(next(iter(samples), ""), str | PathLike) or isinstance(samples, pd.DataFrame):
        if holds != "array":
            raise InputError(f"the model takes {_wanted(encoding, holds)}, not an array")
        return _array(to_inputs(np.asarray(samples), "samples"))
    paths = [Path(path) for path in samples]
    if absent := [path for path in paths if not path.exists()]:
        advice = "; pass a string to label as a text" if holds == "text" else ""
        raise InputError(f"{some(absent)} does not exist{advice}")
    is_table = len(paths) == 1 and paths[0].suffix.lower() in sheets.SUFFIXES + sheets.WORKBOOKS
    if is_tabular and is_table:
        frame = sheets.read_sheet(paths[0], _columns(encoding), encodings)
        return _rows(frame, encoding, images or paths[0].parent, notes)
    if holds == "text" and is_table:
        cells = sheets.read_sheet(paths[0], ["text"], encodings)["text"]
        return text_samples(as_strings(cells).tolist(), cells.index.to_numpy())
    if holds == "array" and len(paths) == 1 and paths[0].suffix.lower() in (".npy", ".npz"):
        return _array(read_inputs(paths[0]))
    if holds not in ("images", "text"):
        raise InputError(f"the model takes {_wanted(encoding, holds)}")
    return _files(paths, holds == "images", encodings, notes)


def _wanted(encoding: Encoding, holds: str) -> str:
    if holds == "table":
        return f"one table with the columns {some(_columns(encoding), 30)}"
    return WANTED[holds]


def _columns(encoding: Encoding) -> list[str]:
    return [part["column"] for part in parts_of(encoding)]


def _array(x: np.ndarray) -> Samples:
    return array_samples(x, np.arange(len(x)))


def _files(paths: Sequence[Path], images: bool, encodings: Sequence[str], notes: Notes) -> Samples:
    files = [
        file
        for path in paths
        for file in (files_of_kind(list_files(path), images, notes) if path.is_dir() else [path])
    ]
    samples, readable = read_files(files, objects(map(str, files)), images, encodings, notes)
    return _counted(samples, readable, notes)


def _rows(frame: pd.DataFrame, encoding: Encoding, folder: Path, notes: Notes) -> Samples:
    columns = []
    for part in parts_of(encoding):
        name, spelling = part["column"], part["spelling"]
        if spelling in DECIMAL_MARKS and frame.attrs.get("decimal", spelling) != spelling:
            spelling = _likelier_mark(frame[name], part)
        columns.append(read_column(name, frame[name], part["holds"], spelling, folder, notes))
        if part["holds"] == "number":
            _check_numbers(columns[-1], as_strings(frame[name]), spelling)
    samples, complete = table_samples(frame[_columns(encoding)], columns, folder)
    return _counted(samples.take(complete), complete, notes)


def _likelier_mark(cells: pd.Series, part: Encoding) -> str:
    """In a file of another locale, 1,234 is whichever number lies in the range of training."""

    def merit(mark: str) -> tuple[int, bool]:
        values = to_numbers(as_strings(cells), mark)
        within = (values >= part["knots"][0]) & (values <= part["knots"][-1])
        return int(within.sum()), mark != part["spelling"]

    return max(DECIMAL_MARKS, key=merit)


def _check_numbers(column: Column, cells: pd.Series, spelling: str) -> None:
    """A few odd cells count as missing, but a column of another kind must not."""
    filled, were_dates = ~is_missing(cells), spelling in DATE_FORMATS
    is_alike = were_dates == (column.spelling in DATE_FORMATS)
    if filled.any() and not (is_alike and np.isfinite(column.values[filled]).any()):
        raise InputError(
            f"column {column.name!r} held {'dates' if were_dates else 'numbers'} in training, "
            f"and now holds {cells[filled].iloc[0]!r}"
        )


def _counted(samples: Samples, readable: np.ndarray, notes: Notes) -> Samples:
    notes.unread += int((~readable).sum())
    if not len(samples):
        raise notes.error("there is no sample to label")
    return samples
