"""The tables that runs write, safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ndsgd_kernels as nk
from ndsgd_kernels.train.data import Dataset, Split
from ndsgd_kernels.train.run_folder import atomic

# A spreadsheet leaves alone a short whole number, and a word that is no date or truth value.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_LEFT_ALONE = re.compile(
    rf"(0|-?[1-9][0-9]{{0,10}})\Z|(?!(true|false|{_MONTH}[\W\d]*\d)\s*\Z)[^\W\d]", re.IGNORECASE
)
# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=[\s\"]*[=+\-@])")


def as_text(name: str) -> str:
    """`name`, behind an apostrophe if a spreadsheet would run it or turn it into something else."""
    return ("" if _LEFT_ALONE.match(name) else "'") + _INNER_FORMULA.sub("'", name)


def write_table(path: Path, rows: Sequence[Mapping[str, Any]], encoding: str = "utf-8") -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({column: None for row in rows for column in row}))
    writer.writeheader()
    writer.writerows(rows)
    with atomic(path) as file:
        file.write(text.getvalue().encode(encoding, errors="backslashreplace"))


def write_suspects(path: Path, suspects: nk.Suspects, data: Dataset) -> None:
    names = [as_text(name) for name in data.classes]
    index = suspects.index.cpu()
    columns = zip(
        data.train.ids[index.numpy()].tolist(),
        data.train.y[index].tolist(),
        suspects.suggested.tolist(),
        suspects.score.tolist(),
        strict=True,
    )
    rows = [
        {
            "sample": as_text(str(sample)),
            "label": names[label],
            "suggested": names[suggested],
            "score": round(score, 4),
        }
        for sample, label, suggested, score in columns
    ]
    # Excel reads accents only after a byte-order mark, which plainer readers trip over.
    plain = all(row["sample"].isascii() for row in rows) and "".join(names).isascii()
    write_table(path, rows, "utf-8" if plain else "utf-8-sig")


def suspects_quality(suspects: nk.Suspects, train: Split) -> dict[str, float]:
    """The ranking's area under the ROC curve, where the true labels are known."""
    if train.clean is None:
        return {}
    wrong = (train.y != train.clean)[suspects.index.cpu()]
    if wrong.all() or not wrong.any():
        return {}
    pairs_in_order = wrong.cumsum(0)[~wrong].sum()
    return {"suspects_auroc": int(pairs_in_order) / (int(wrong.sum()) * int((~wrong).sum()))}
