"""What `audit` returns."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

Task = Literal["classification", "multilabel", "regression"]
# A tensor if the features were one and the values are numbers, and otherwise a NumPy array.
Array = Any


class Confusion(NamedTuple):
    """`rows` flagged rows carry the label `given` and seem to belong to `suggested`."""

    given: Any
    suggested: Any
    rows: int


@dataclass(frozen=True, repr=False)
class AuditReport:
    """The findings for N rows. Each array is [N], in the rows' order, unless it says otherwise.

    Attributes:
        task: How the labels were read.
        classes: The distinct labels, sorted; the L tags of multi-label targets; [] in regression.
        given: The labels that were audited. Multi-label targets are [N, L], boolean.
        wrong: Whether the label is more likely wrong than right.
        score: The probability that the label is wrong. Check the highest first.
        suggested: Like `given`, with the likeliest value in each flagged or unlabelled row.
        noise_rate: The estimated share of wrong labels, or None.
        reason: Why `noise_rate` is None and nothing is flagged; None if the audit could judge.
        unjudged: The classes or tags that the features do not pick out. They are never flagged.
        confusions: The pairs of classes among the flagged rows, the commonest first.
        neighbours: The nearest other rows, [N, k], nearest first.
        distances: The distances to those rows, [N, k].
        duplicates: Whether another row is the same, or nearly so.
        duplicate_group: The first row of the group of duplicates, or -1.
        conflicting: Whether the row's duplicates differ in their labels.
        test_duplicate: The row of `test_features` that this one duplicates, or -1.
        outliers: Whether the row lies unusually far from all others.
        outlier_score: How far, in robust standard deviations of the log distance.
        index: The pandas index of the input, if it had one.
    """

    task: Task
    classes: list[Any]
    given: Array
    wrong: Array
    score: Array
    suggested: Array
    noise_rate: float | None
    reason: str | None
    unjudged: list[Any]
    confusions: list[Confusion]
    neighbours: Array
    distances: Array
    duplicates: Array
    duplicate_group: Array
    conflicting: Array
    test_duplicate: Array
    outliers: Array
    outlier_score: Array
    index: Any = None

    def to_frame(self) -> Any:
        """A pandas DataFrame with one row for each sample, in the rows' order."""
        import pandas as pd

        columns = {
            "given": self.given,
            "suggested": self.suggested,
            "wrong": self.wrong,
            "score": self.score,
            "duplicate_group": self.duplicate_group,
            "conflicting": self.conflicting,
            "test_duplicate": self.test_duplicate,
            "outlier": self.outliers,
            "outlier_score": self.outlier_score,
        }
        table: dict[str, Any] = {name: as_array(value) for name, value in columns.items()}
        if self.task == "multilabel":
            for name in ("given", "suggested"):
                table[name] = [
                    [self.classes[tag] for tag in row.nonzero()[0]] for row in table[name]
                ]
        return pd.DataFrame(table, index=self.index)

    def __repr__(self) -> str:
        if self.noise_rate is None:
            labels = f"no label is flagged, because {self.reason}"
        else:
            labels = f"{int(self.wrong.sum())} flagged, about {self.noise_rate:.1%} wrong"
        return (
            f"AuditReport({len(self.wrong)} rows: {labels}; {int(self.duplicates.sum())} "
            f"duplicates, {int(self.conflicting.sum())} of them conflicting; "
            f"{int(self.outliers.sum())} outliers)"
        )


def as_array(value: Any) -> np.ndarray:
    """Whatever `numpy.asarray` takes, and tensors of any device and type."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    value = value.detach().cpu()
    return (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
