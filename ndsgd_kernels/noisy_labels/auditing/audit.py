"""The entry point: reads the inputs, builds the graph once, and gathers the findings."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels.common.progress import Progress
from ndsgd_kernels.noisy_labels.auditing.graph import (
    NEIGHBOURS,
    OUTLIER_DEVIATIONS,
    Graph,
    Metric,
    scaling,
)
from ndsgd_kernels.noisy_labels.auditing.inputs import (
    Labels,
    read_confirmed,
    read_labels,
    read_matrix,
    read_probabilities,
    shared_index,
)
from ndsgd_kernels.noisy_labels.auditing.regression import on_quantities
from ndsgd_kernels.noisy_labels.auditing.report import AuditReport, Confusion, Task, as_array
from ndsgd_kernels.noisy_labels.auditing.verdicts import Verdict, no_verdict, on_classes, on_tags

FEWEST_LABELS = 10


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def audit(
    features: Any,
    labels: Any,
    *,
    probabilities: Any = None,
    test_features: Any = None,
    confirmed: Any = None,
    task: Task | None = None,
    metric: Metric = "auto",
    k: int = NEIGHBOURS,
    progress: Progress | None = None,
) -> AuditReport:
    """Find the wrong labels, the duplicates and the outliers among N rows, with no training run.

    Every input may be a tensor, a NumPy array, a list or pandas. The report holds tensors on the
    features' device if they are a tensor, and NumPy arrays otherwise.

    Args:
        features: Finite numbers [N, D], best from an encoder that was not trained on these labels.
        labels: Classes [N] as strings or numbers, quantities [N], tags [N, L] as 0 and 1, or a
            list of tags for each row. None, NaN or -100 marks a row without a class.
        probabilities: A model's [N, K] for the sorted classes, or [N, L] for the tags, each from
            a fit that did not see the row. They count as far as they help to predict the labels.
        test_features: Rows [M, D] of a test set, in which to look for duplicates.
        confirmed: A mask [N] of the labels that a person has checked. They are never flagged.
        task: "classification", "multilabel" or "regression", if the labels leave it unclear.
        metric: "cosine", or "euclidean" on the columns as they are. "auto" takes the cosine from
            48 columns on, and below that the Euclidean distance between standardised columns.
        k: The number of neighbours.
        progress: Called now and then with the share of the search that is done.
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    index = shared_index(features, labels)
    read = read_labels(labels, task)
    matrix = read_matrix("features", features, rows=len(read.given))
    if len(matrix) < 2:
        raise ValueError("features must have at least 2 rows")
    probabilities = read_probabilities(probabilities, read)
    confirmed = read_confirmed(confirmed, len(matrix))
    to_points = scaling(matrix, metric)
    if test_features is not None:
        test_features = read_matrix("test_features", test_features, columns=matrix.shape[1])

    graph = Graph(to_points(matrix), k, progress)
    verdict = _judge(graph, read, probabilities)
    score = verdict.score * ~confirmed
    wrong = score > 0.5
    suggested = _suggestions(read, verdict, wrong)
    group = graph.duplicate_group
    test_duplicate = torch.full_like(group, -1)
    if test_features is not None:
        test_duplicate = graph.duplicates_in(to_points(test_features.to(matrix)))
    outlier_score = graph.outlier_scores()

    def like_features(array: Tensor | np.ndarray) -> Any:
        if isinstance(features, Tensor) and as_array(array[:0]).dtype.kind in "biuf":
            return torch.as_tensor(array, device=features.device)
        return as_array(array)

    arrays = {
        "given": read.given,
        "wrong": wrong,
        "score": score,
        "suggested": suggested,
        "neighbours": graph.neighbours,
        "distances": graph.distances,
        "duplicates": group >= 0,
        "duplicate_group": group,
        "conflicting": _conflicting(read, group),
        "test_duplicate": test_duplicate,
        "outliers": outlier_score > OUTLIER_DEVIATIONS,
        "outlier_score": outlier_score,
    }
    noise_rate = verdict.noise_rate
    if noise_rate is not None:
        noise_rate = max(0.0, noise_rate - float(verdict.score[confirmed].sum() / read.known.sum()))
    return AuditReport(
        task=read.task,
        classes=read.classes.tolist(),
        noise_rate=noise_rate,
        reason=verdict.reason,
        unjudged=read.classes[list(verdict.unjudged)].tolist(),
        confusions=_confusions(read, suggested, wrong.numpy()),
        index=index,
        **{name: like_features(array) for name, array in arrays.items()},
    )


def _judge(graph: Graph, labels: Labels, probabilities: Tensor | None) -> Verdict:
    if labels.known.sum() < FEWEST_LABELS:
        return no_verdict(labels.values, f"fewer than {FEWEST_LABELS} rows have a label")
    if labels.task == "regression":
        return on_quantities(graph, labels.values)
    if labels.task == "multilabel":
        return on_tags(graph, labels.values, probabilities)
    if len(labels.classes) > labels.known.sum() / 2:
        return no_verdict(
            labels.values,
            "the classes have fewer than two rows each; for quantities, pass task='regression'",
        )
    return on_classes(graph, labels.values, len(labels.classes), probabilities)


def _suggestions(labels: Labels, verdict: Verdict, wrong: Tensor) -> np.ndarray:
    suggested, changed = labels.given.copy(), wrong | ~labels.known
    if labels.task == "classification":
        changed &= verdict.alternative >= 0
        suggested[changed.numpy()] = labels.classes[verdict.alternative[changed].numpy()]
    else:
        suggested[changed.numpy()] = verdict.alternative[changed].numpy()
    return suggested


def _conflicting(labels: Labels, group: Tensor) -> Tensor:
    """Whether [N] the row's group of duplicates holds more than one label."""
    rows = ((group >= 0) & labels.known).nonzero()[:, 0]
    some_row = torch.zeros_like(group).scatter_(0, group[rows], rows)
    differs = labels.values[rows] != labels.values[some_row[group[rows]]]
    return torch.isin(group, group[rows[differs.any(1) if differs.ndim > 1 else differs]])


def _confusions(labels: Labels, suggested: np.ndarray, wrong: np.ndarray) -> list[Confusion]:
    if labels.task != "classification":
        return []
    pairs = Counter(zip(labels.given[wrong].tolist(), suggested[wrong].tolist(), strict=True))
    return [Confusion(*pair, rows) for pair, rows in pairs.most_common()]
