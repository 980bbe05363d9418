"""The exact neighbour graph, and the duplicates and outliers that it shows."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ndsgd_kernels.common.progress import Progress
from ndsgd_kernels.ops.knn import knn

Metric = Literal["auto", "cosine", "euclidean"]

NEIGHBOURS = 30
# Narrower features are taken for measurements in their own units, and wider ones for embeddings.
EMBEDDING_WIDTH = 48
# A duplicate is this many times nearer than the typical row's nearest distinct neighbour.
DUPLICATE_RATIO = 4.0
OUTLIER_DEVIATIONS = 3.5
# The median absolute deviation of a standard normal variable.
NORMAL_MAD = 0.6745


class Graph(NamedTuple):
    points: Tensor  # [N, D], in which Euclidean distance is the metric
    distances: Tensor  # [N, k], infinite where a neighbour is missing
    neighbours: Tensor  # [N, k], -1 where a neighbour is missing


def scaling(features: Tensor, metric: Metric) -> Callable[[Tensor], Tensor]:
    """The map from rows like `features` [N, D] to the points that are searched."""
    if metric not in ("auto", "cosine", "euclidean"):
        raise ValueError(f"metric must be 'auto', 'cosine' or 'euclidean', got {metric!r}")
    if metric == "cosine" or (metric == "auto" and features.shape[1] >= EMBEDDING_WIDTH):
        return lambda rows: F.normalize(rows, eps=torch.finfo(rows.dtype).tiny).float()
    mean = features.mean(0)
    if metric == "euclidean":
        return lambda rows: (rows - mean).float()
    spread = features.std(0, correction=0)
    return lambda rows: ((rows - mean) / spread.where(spread > 0, 1)).float()


def build_graph(points: Tensor, k: int = NEIGHBOURS, progress: Progress | None = None) -> Graph:
    return Graph(points, *knn(points, min(k, len(points) - 1), progress=progress))


def duplicate_radius(graph: Graph) -> Tensor:
    """The distance up to which two rows count as the same."""
    nearest = graph.distances.where(graph.distances > 0, torch.inf).amin(1)
    return nearest[nearest.isfinite()].median().nan_to_num(0) / DUPLICATE_RATIO


def duplicate_groups(graph: Graph) -> Tensor:
    """For each row [N], the first row of its group of duplicates, or -1."""
    rows, ranks = (graph.distances <= duplicate_radius(graph)).nonzero().T
    others = graph.neighbours[rows, ranks]
    rows, others = torch.cat([rows, others]), torch.cat([others, rows])
    first = torch.arange(len(graph.points), device=rows.device)
    while (first[rows] != first[others]).any():
        first.scatter_reduce_(0, rows, first[others], "amin")
        first = first[first]
    return torch.full_like(first, -1).index_put_((rows,), first[rows])


def duplicates_in(graph: Graph, test_points: Tensor) -> Tensor:
    """For each row [N], the row of `test_points` [M, D] that it duplicates, or -1."""
    distances, nearest = knn(graph.points, 1, test_points)
    return nearest.where(distances <= duplicate_radius(graph), -1)[:, 0]


def outlier_scores(graph: Graph) -> Tensor:
    """How far [N] each row lies from its nearest neighbours, in robust standard deviations."""
    reach = graph.distances[:, :5].mean(1).log()
    centre = reach[reach.isfinite()].median()
    spread = (reach - centre)[reach > centre].median() / NORMAL_MAD
    return ((reach - centre) / spread).nan_to_num(0, 0, 0)
