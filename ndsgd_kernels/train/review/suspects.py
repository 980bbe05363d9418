"""suspects.csv: a row for each sample, the most doubtful first, with a column for the fixes."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ndsgd_kernels.train.data import Source
from ndsgd_kernels.train.data.fixes import drop_word, sample_keys
from ndsgd_kernels.train.data.splits import DROPPED
from ndsgd_kernels.train.review.duplicates import Duplicates
from ndsgd_kernels.train.review.findings import Findings
from ndsgd_kernels.train.review.previews import Previews
from ndsgd_kernels.train.spreadsheet import as_text, write_table

COLUMNS = (
    "sample",
    "label",
    "suggested",
    "score",
    "wrong",
    "fix",
    "split",
    "notes",
    "content",
    "key",
)
CONTENT_LETTERS = 200


def write_suspects(
    path: Path, findings: Findings, groups: list[Duplicates], source: Source
) -> None:
    """Earlier fixes are carried along, so the newest file always holds them all."""
    names, keys = [as_text(name) for name in source.classes], sample_keys(source)
    previews, notes = Previews(source), _notes(findings, groups)

    def cells(row: int, label: int) -> dict[str, Any]:
        is_dropped, is_checked = source.splits[row] == DROPPED, source.checked[row]
        fix = drop_word(source.classes) if is_dropped else names[source.labels[row]]
        content = previews.text(row, CONTENT_LETTERS)
        return dict.fromkeys(COLUMNS, "") | {
            "sample": as_text(str(source.samples.ids[row])),
            "label": names[source.written[row] if is_checked else label],
            "fix": fix if is_checked else "",
            "split": source.splits[row],
            "content": content and as_text(content),
            "key": keys[row],
        }

    table = []
    for place in findings.ranking().tolist():
        row = cells(findings.rows[place], findings.labels[place])
        row |= {"suggested": names[findings.suggested[place]], "notes": ", ".join(notes[place])}
        if np.isfinite(score := findings.score[place]):
            row["score"] = round(float(score), 4)
        if findings.noise_rate is not None:
            row["wrong"] = "yes" if findings.wrong[place] else "no"
        table.append(row)
    unaudited = np.setdiff1d(np.flatnonzero(source.checked), findings.rows)
    table += [cells(row, source.written[row]) for row in unaudited]
    for stale in source.stale_fixes:
        kept = {name: as_text(stale[name].removeprefix("'")) for name in COLUMNS if stale.get(name)}
        table.append(kept | {"score": "", "wrong": "", "notes": "no longer in the data"})
    write_table(path, table)


def _notes(findings: Findings, groups: list[Duplicates]) -> dict[int, list[str]]:
    notes: dict[int, list[str]] = defaultdict(list)
    for number, group in enumerate(groups, 1):
        flaws = ["labels differ"] * group.conflicting + ["shared between splits"] * group.leaking
        for place in group.places.tolist():
            notes[place] += [f"duplicate group {number}", *flaws]
    for place in np.flatnonzero(findings.outlier_score).tolist():
        notes[place].append("outlier")
    return notes
