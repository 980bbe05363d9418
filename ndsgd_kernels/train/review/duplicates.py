"""The groups of duplicates among the findings, and what is wrong with each."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ndsgd_kernels.train.data import Source
from ndsgd_kernels.train.review.findings import Findings


class Duplicates(NamedTuple):
    places: np.ndarray  # in the findings
    conflicting: bool  # whether their labels differ
    leaking: bool  # whether they lie in more than one split


def duplicate_groups(findings: Findings, source: Source) -> list[Duplicates]:
    """The harmful groups first."""
    places = np.flatnonzero(findings.duplicate_group >= 0)
    members = pd.DataFrame(
        {"label": findings.labels[places], "split": source.splits[findings.rows[places]]}
    ).groupby(findings.duplicate_group[places])
    mixed = (members.nunique() > 1).to_dict("index")
    groups = [
        Duplicates(places[within], mixed[group]["label"], mixed[group]["split"])
        for group, within in members.indices.items()
    ]
    return sorted(groups, key=lambda group: (not group.conflicting, not group.leaking))
