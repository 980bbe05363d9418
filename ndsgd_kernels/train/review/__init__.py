"""The files through which a person reviews the labels: suspects.csv and report.html."""

from pathlib import Path

from ndsgd_kernels.train.data import Source
from ndsgd_kernels.train.review.duplicates import Duplicates, duplicate_groups
from ndsgd_kernels.train.review.findings import Findings
from ndsgd_kernels.train.review.page import write_page
from ndsgd_kernels.train.review.suspects import write_suspects


def write(folder: Path, findings: Findings, source: Source) -> list[Duplicates]:
    """Write both files, and return the groups of duplicates that they list."""
    groups = duplicate_groups(findings, source)
    write_page(folder / "report.html", findings, groups, source)
    write_suspects(folder / "suspects.csv", findings, groups, source)
    return groups
