"""The tables that runs write, safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ndsgd_kernels.train.files import atomic

# A spreadsheet leaves alone a short whole number, the path of a file, and a word that is no date
# or truth value.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_LEFT_ALONE = re.compile(
    r"(0|-?[1-9][0-9]{0,10})\Z|[\w.]*/.*\.[a-z]+\Z|"
    rf"(?!(true|false|{_MONTH}[\W\d]*\d)\s*\Z)[^\W\d]",
    re.IGNORECASE,
)
# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=[\s\"]*[=+\-@])")


def as_text(name: str) -> str:
    """`name`, behind an apostrophe if a spreadsheet would run it or turn it into something else."""
    return ("" if _LEFT_ALONE.match(name) else "'") + _INNER_FORMULA.sub("'", name)


def table_text(rows: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({column: None for row in rows for column in row}))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = table_text(rows)
    # Excel reads accents only after a byte-order mark, which plainer readers trip over.
    with atomic(path) as file:
        file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace"))
