"""Tables with a column of labels, in one file or in one for each split."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data import sheets
from ndsgd_kernels.train.data.cells import DATE_FORMATS, DECIMAL_MARKS, best_spellings, to_numbers
from ndsgd_kernels.train.data.columns import (
    as_strings,
    cell_digests,
    is_numbering,
    kind_of,
    plain_numbers,
    read_column,
)
from ndsgd_kernels.train.data.labels import FEW_CLASSES, UNLABELLED, folded, whole_labels
from ndsgd_kernels.train.data.samples import Column, Labelled, Notes, Samples, mixed, objects, some
from ndsgd_kernels.train.data.splits import SPLITS, split_named

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "fold", "usage")


class NoLabels(InputError):
    """The table has no column of that name."""


def split_files(folder: Path) -> list[Path]:
    """Files such as train.csv and test.csv in `folder`; none unless one is for training."""
    tables = [f for f in sorted(folder.iterdir()) if f.suffix.lower() in sheets.SUFFIXES]
    named = [file for file in tables if split_named(file.stem) and file.name[0] not in ".~"]
    named.sort(key=lambda file: SPLITS.index(str(split_named(file.stem))))
    return named if named and split_named(named[0].stem) == "train" else []


def read_tables(files: Sequence[Path], config: Config, notes: Notes) -> Labelled:
    frame, splits = _joined(files, config, notes)
    # Footers, totals and rows of units have no label, and would disguise what a column holds.
    is_blank = (as_strings(frame[config.label]) == "").to_numpy()
    notes.skip(UNLABELLED, frame.index[is_blank])
    frame, splits = frame[~is_blank], splits[~is_blank]
    if not len(frame):
        raise InputError(f"column {config.label!r} of {files[0]} is empty")
    labels = _labels(frame.pop(config.label), config, files[0])
    for name in (name for name in frame.columns if config.splits and folded(name) in SPLIT_COLUMNS):
        named = as_strings(frame[name])
        roles = named.map({value: split_named(value) for value in named.unique()})
        if (roles == "train").any():
            splits = roles.to_numpy(object, na_value="")
            notes.skip(f"rows whose {name!r} names no split", frame.index[splits == ""])
            frame = frame.drop(columns=name)
    if frame.attrs.get("decimal") == ".":
        frame = pd.DataFrame({name: plain_numbers(cells) for name, cells in frame.items()})
    folder = Path(config.images or files[0].parent)
    columns = _useful_columns(frame, labels, folder, config, notes)
    if not columns:
        raise notes.error(f"{files[0]} has no column to learn from: name some with --columns")
    samples, complete = table_samples(frame, columns, folder)
    kept = complete & (splits != "")
    return Labelled(samples.take(kept), labels[kept], splits[kept])


def table_samples(
    frame: pd.DataFrame, columns: list[Column], folder: Path
) -> tuple[Samples, np.ndarray]:
    """All rows as samples, and a mask of those whose images could be read."""
    complete = np.ones(len(frame), bool)
    for column in (column for column in columns if column.kind == "images"):
        complete &= np.array([picture is not None for picture in column.values], bool)
        if not complete.any():
            raise InputError(
                f"no image in column {column.name!r}, such as {frame[column.name].iloc[0]!r}, can "
                f"be read from {folder}: pass the folder that the paths start from as --images"
            )
    decimal = frame.attrs.get("decimal", ".")
    cells = (cell_digests(frame[name], decimal) for name in sorted(frame.columns))
    digests = reduce(mixed, cells, np.zeros(len(frame), np.int64))
    return Samples(objects(frame.index.tolist()), columns, digests), complete


def _joined(files: Sequence[Path], config: Config, notes: Notes) -> tuple[pd.DataFrame, np.ndarray]:
    """The files' rows under their ids, and the split of each."""
    try:
        first = sheets.read_sheet(files[0], [config.label], config.encoding)
    except sheets.MissingColumn as error:
        raise NoLabels(f"{error}: name the column of labels with --label") from error
    frames = {files[0]: first}
    for file in files[1:]:
        try:
            frames[file] = sheets.read_sheet(file, list(first.columns), config.encoding)
        except sheets.MissingColumn as error:
            if error.column != config.label:
                raise
            notes.skip("tables without labels", [file])
    if len(files) == 1:
        return first, np.full(len(first), "train", object)
    parts = [
        frame[first.columns].rename(index=lambda row, file=file: f"{file.name}:{row}")
        for file, frame in frames.items()
    ]
    splits = objects(split_named(file.stem) for file in frames)
    return pd.concat(parts), splits.repeat([len(part) for part in parts])


def _labels(cells: pd.Series, config: Config, file: Path) -> np.ndarray:
    """Whole numbers if all labels are, so that 1 and 1.0 agree and 10 sorts after 9."""
    if isinstance(next(iter(cells.dropna()), None), np.ndarray):
        raise InputError(f"{file} holds lists of labels, which only nk.audit in Python takes")
    cells = as_strings(cells)
    (decimal, *_), share = best_spellings(cells, DECIMAL_MARKS)
    # 007 is a code, and 1,200 may be a list or a fraction.
    if share < 1 or cells.str.contains(r"^0[0-9]|[0-9]{16}|[^0-9.,+-].*[0-9]|[0-9][^0-9.,]").any():
        return cells.to_numpy(object)
    numbers = to_numbers(cells, decimal)
    if not (numbers % 1 > 0).any():
        return whole_labels(numbers)
    if cells.nunique() > FEW_CLASSES and not config.exact_labels:
        raise InputError(
            f"column {config.label!r} of {file} holds measurements, and the command needs classes; "
            "nk.audit in Python also takes regression targets"
        )
    return cells.to_numpy(object)


def _useful_columns(
    frame: pd.DataFrame, labels: np.ndarray, folder: Path, config: Config, notes: Notes
) -> list[Column]:
    chosen, ignored = (set(map(folded, names)) for names in (config.columns, config.ignore))
    for option, names in (("--columns", chosen), ("--ignore", ignored)):
        if unknown := sorted(names - set(map(folded, frame.columns))):
            raise InputError(
                f"{option} names {some(unknown)}; the table has {some(frame.columns, 30)}"
            )
    columns = []
    for name, cells in frame.items():
        if folded(name) in ignored or (chosen and folded(name) not in chosen):
            notes.skip("columns that you left out", [name])
        elif (kind := kind_of(cells)) is None and not chosen:
            notes.skip("columns of identifiers, links or nested values", [name])
        else:
            decimal = frame.attrs.get("decimal", ".")
            column = read_column(name, cells, kind or "text", decimal, folder, notes)
            if not chosen and (flaw := _flaw(column, labels)):
                notes.skip(f"columns that {flaw}", [name])
            else:
                columns.append(column)
    kinds = [f"{c.name} ({'date' if c.spelling in DATE_FORMATS else c.kind})" for c in columns]
    notes.remarks.append(f"Columns: {some(kinds, 30)}")
    return columns


def _flaw(column: Column, labels: np.ndarray) -> str | None:
    if column.kind in ("array", "images"):
        return None
    if is_numbering(column):
        return "number the rows"
    values, classes = pd.factorize(column.values)[0], pd.factorize(labels)[0]
    if values.min(initial=0) == values.max(initial=0) or (values < 0).all():
        return "hold one value"
    # A column such as label_name would vouch for every wrong label.
    pairs = len(np.unique(values * (classes.max() + 2) + classes))
    if pairs == len(np.unique(values)) == len(np.unique(classes)) < len(values) / 2:
        return "repeat the labels"
    return None
