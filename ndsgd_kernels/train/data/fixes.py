"""Applies what a person decided in suspects.csv, and leaves their own files as they are."""

import difflib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.labels import folded
from ndsgd_kernels.train.data.samples import digests, mixed, some
from ndsgd_kernels.train.data.sheets import read_sheet
from ndsgd_kernels.train.data.source import Source
from ndsgd_kernels.train.data.splits import DROPPED
from ndsgd_kernels.train.spreadsheet import as_text

KEEP, ACCEPT, DROP = "keep", "accept", "drop"
DROPPED_NUMBER = -1


def sample_keys(source: Source) -> list[str]:
    """Ties a row of suspects.csv to a content and a label, wherever the sample has moved since."""
    labels = digests(map(folded, source.classes))[source.written]
    # The letter stops a spreadsheet from taking it for a number.
    return [f"k{key & 2**48 - 1:012x}" for key in mixed(source.samples.digests, labels).tolist()]


def drop_word(classes: list[str]) -> str:
    """A class may be named "drop", and then comes first."""
    return f"({DROP})" if DROP in map(folded, classes) else DROP


def apply_fixes(source: Source, path: Path) -> Source:
    frame = read_sheet(path, ["sample"]).rename(columns=folded)
    if not {"fix", "label"} & set(frame.columns):
        raise InputError(f"{path} must have a column named fix beside sample")
    find, classes = _Finder(source), _Classes(source.classes)
    decided: dict[int, tuple[int, int]] = {}
    stale = []
    for line, cells in zip(frame.index, frame.astype(str).to_dict("records"), strict=True):
        fix, label, where = cells.get("fix", ""), cells.get("label", ""), f"row {line} of {path}"
        rows = find(cells["sample"], cells.get("key", ""))
        if fix and not rows:
            stale.append(cells)
        for row in rows:
            written = int(source.written[row])
            if fix:
                number = classes.decision(fix, written, cells.get("suggested", ""), where)
            # Typing over the label is a fix too.
            elif not label or (number := classes.number(label, where)) == written:
                continue
            if decided.setdefault(row, (number, line))[0] != number:
                raise InputError(f"{where} contradicts row {decided[row][1]}")
    if stale and not decided:
        raise InputError(
            f"no fix in {path} matches a sample of {source.path}: it comes from other data, or "
            "those samples or their labels have changed since"
        )
    source.notes.skip("fixes whose sample or label has changed", (c["sample"] for c in stale))
    return replace(_fixed(source, {r: n for r, (n, _) in decided.items()}), stale_fixes=stale)


def _fixed(source: Source, decided: dict[int, int]) -> Source:
    rows, numbers = np.array(list(decided), int), np.array(list(decided.values()), int)
    labels, splits, checked = source.written.copy(), source.splits.copy(), source.checked.copy()
    dropped = numbers == DROPPED_NUMBER
    labels[rows[~dropped]], splits[rows[dropped]], checked[rows] = numbers[~dropped], DROPPED, True
    changed = int((labels != source.written).sum())
    source.notes.remarks.append(
        f"Fixes: {changed:,} relabelled, {(~dropped).sum() - changed:,} confirmed, "
        f"{dropped.sum():,} dropped"
    )
    if emptied := set(source.splits) - set(splits):
        raise InputError(f"the fixes drop every sample of the {emptied.pop()} split")
    return replace(source, labels=labels, splits=splits, checked=checked)


class _Finder:
    """Finds a row's samples by its key if it has one, since names and row numbers go stale."""

    def __init__(self, source: Source) -> None:
        self.keys = sample_keys(source)
        self.by_id = {
            spelling: row
            for row, name in enumerate(map(str, source.samples.ids))
            for spelling in (name, as_text(name))
        }
        self.by_key = defaultdict(list)
        for row, key in enumerate(self.keys):
            self.by_key[key].append(row)

    def __call__(self, sample: str, key: str) -> list[int]:
        row = self.by_id.get(sample, self.by_id.get(sample.replace("\\", "/")))
        if row is not None and key.lower() in ("", self.keys[row]):
            return [row]
        return self.by_key.get(key.lower(), [])


class _Classes:
    """Reads the name of a class as it was written to the sheet, or as a person types it."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.numbers = {
            spell(name): number
            for spell in (folded, str, as_text)
            for number, name in enumerate(names)
        }

    def find(self, cell: str) -> int | None:
        return self.numbers.get(cell, self.numbers.get(folded(cell.removeprefix("'"))))

    def number(self, cell: str, where: str) -> int:
        if (number := self.find(cell)) is None:
            close = difflib.get_close_matches(cell, self.names) or self.names
            raise InputError(
                f"{where} holds {cell!r}, which is no class. A fix is {KEEP}, {ACCEPT}, {DROP} or "
                f"a class such as {some([repr(name) for name in close])}"
            )
        return number

    def decision(self, fix: str, written: int, suggested: str, where: str) -> int:
        word = folded(fix).strip("()") if self.find(fix) is None else None
        if word in (KEEP, DROP):
            return written if word == KEEP else DROPPED_NUMBER
        return self.number(suggested if word == ACCEPT else fix, where)
