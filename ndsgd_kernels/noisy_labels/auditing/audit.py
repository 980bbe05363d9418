"""The entry point: reads the inputs, builds the graph once, and gathers the findings."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.common.progress import Progress
from ndsgd_kernels.noisy_labels.auditing import graph as graphs
from ndsgd_kernels.noisy_labels.auditing.classes import judge_classes
from ndsgd_kernels.noisy_labels.auditing.inputs import read_labels, read_matrix
from ndsgd_kernels.noisy_labels.auditing.report import AuditReport, Confusion, Task, as_numpy


def audit(
    features: Any,
    labels: Any,
    *,
    probabilities: Any = None,
    test_features: Any = None,
    confirmed: Any = None,
    task: Task | None = None,
    metric: graphs.Metric = "auto",
    k: int = graphs.NEIGHBOURS,
    progress: Progress | None = None,
) -> AuditReport:
    """Find the wrong labels, the duplicates and the outliers among N rows, with no training run."""
    read = read_labels(labels, task)
    matrix = read_matrix("features", features, len(read.given))
    to_points = graphs.scaling(matrix, metric)
    graph = graphs.build_graph(to_points(matrix), k, progress)
    values = read.values.to(matrix.device)
    verdict = judge_classes(graph, values, len(read.classes))
    score = verdict.score
    if confirmed is not None:
        score = score * ~torch.tensor(as_numpy(confirmed))
    wrong = score > 0.5
    flagged = as_numpy(wrong | (values < 0))
    suggested = read.given.copy()
    suggested[flagged] = read.classes[as_numpy(verdict.alternative)[flagged]]
    pairs = Counter(
        zip(read.given[as_numpy(wrong)].tolist(), suggested[as_numpy(wrong)].tolist(), strict=True)
    )
    group = graphs.duplicate_groups(graph)
    test_duplicate = torch.full_like(group, -1)
    if test_features is not None:
        test_duplicate = graphs.duplicates_in(
            graph, to_points(read_matrix("test_features", test_features))
        )
    outlier_score = graphs.outlier_scores(graph)
    arrays = {
        "wrong": wrong,
        "score": score,
        "neighbours": graph.neighbours,
        "distances": graph.distances,
        "duplicates": group >= 0,
        "duplicate_group": group,
        "conflicting": (group >= 0) & torch.isin(group, group[values != values[group]]),
        "test_duplicate": test_duplicate,
        "outliers": outlier_score > graphs.OUTLIER_DEVIATIONS,
        "outlier_score": outlier_score,
    }
    return AuditReport(
        task=read.task,
        classes=read.classes.tolist(),
        given=read.given,
        suggested=suggested,
        noise_rate=verdict.noise_rate,
        reason=verdict.reason,
        confusions=[Confusion(*pair, rows) for pair, rows in pairs.most_common()],
        **{name: a if isinstance(features, Tensor) else as_numpy(a) for name, a in arrays.items()},
    )
