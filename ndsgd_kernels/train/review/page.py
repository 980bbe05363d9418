"""report.html: the findings on one page that needs no other file, no network and no script."""

import base64
import io
from collections import Counter
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ndsgd_kernels.train.data import Source
from ndsgd_kernels.train.data.samples import some
from ndsgd_kernels.train.files import atomic
from ndsgd_kernels.train.review.duplicates import Duplicates
from ndsgd_kernels.train.review.findings import Findings
from ndsgd_kernels.train.review.previews import Previews

# Enough for an hour's work, in a few megabytes. The CSV has every sample.
SUSPECTS, GROUPS, GROUP_MEMBERS, OUTLIERS, CLASSES, CONFUSIONS = 200, 30, 6, 24, 12, 12
TEXT_LETTERS, SKIPPED_NAMES = 400, 500


def write_page(path: Path, findings: Findings, groups: list[Duplicates], source: Source) -> None:
    previews, names = Previews(source), source.classes

    @cache
    def card(place: int) -> dict[str, Any]:
        row = findings.rows[place]
        return {
            "name": source.samples.ids[row],
            "split": source.splits[row],
            "label": names[findings.labels[place]],
            "suggested": names[findings.suggested[place]],
            "chance": 0.5 + np.tanh(findings.score[place] / 2) / 2,
            "image": _jpeg(previews, row),
            "text": previews.text(row, TEXT_LETTERS),
        }

    wrong = findings.wrong
    unchecked = int(np.isfinite(findings.score).sum())
    shown = min(SUSPECTS, unchecked if findings.noise_rate is None else int(wrong.sum()))
    suspects = [
        (card(place), [card(near) for near in findings.neighbours[place]])
        for place in findings.ranking()[:shown]
    ]
    totals, flagged = (np.bincount(findings.labels, w, len(names)) for w in (None, wrong))
    worst = (-flagged / totals.clip(min=1)).argsort(kind="stable")
    pairs = Counter(zip(findings.labels[wrong], findings.suggested[wrong], strict=True))
    outliers = (-findings.outlier_score).argsort()[: np.count_nonzero(findings.outlier_score)]
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        name=source.path.name,
        findings=findings,
        splits=Counter(source.splits[findings.rows]),
        classes=[(names[n], int(totals[n]), int(flagged[n])) for n in worst],
        unjudged=some([names[number] for number in findings.unjudged], 30),
        listed_classes=CLASSES,
        confusions=[(names[a], names[b], n) for (a, b), n in pairs.most_common(CONFUSIONS)],
        suspects=suspects,
        groups=groups,
        shown_groups=[(g, list(map(card, g.places[:GROUP_MEMBERS]))) for g in groups[:GROUPS]],
        outlier_count=len(outliers),
        outliers=list(map(card, outliers[:OUTLIERS])),
        notes=source.notes.lines(SKIPPED_NAMES),
    )
    with atomic(path) as file:
        file.write(page.encode(errors="replace"))


def _jpeg(previews: Previews, row: int) -> str | None:
    if (image := previews.image(row)) is None:
        return None
    content = io.BytesIO()
    # Small images are shown enlarged, where every artefact would be seen.
    image.save(content, "JPEG", quality=80 if max(image.size) > 64 else 95, subsampling=0)
    return base64.b64encode(content.getvalue()).decode()
