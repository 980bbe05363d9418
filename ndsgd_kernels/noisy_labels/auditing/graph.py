"""The exact neighbour graph, and the duplicates and outliers that it shows."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ndsgd_kernels.common.progress import Progress
from ndsgd_kernels.noisy_labels.auditing.whitening import Whitening, whiten
from ndsgd_kernels.ops.knn import knn

Metric = Literal["auto", "cosine", "euclidean"]

NEIGHBOURS = 30
# Narrower features are taken for measurements in their own units, and wider ones for embeddings.
EMBEDDING_WIDTH = 48
# The widths of the two kernels, in units of the mean rise of squared distance over the neighbours.
KERNEL_WIDTHS = (0.2, 1.0)
# A duplicate is at least this many times nearer than the last neighbour. CIFAR-10's recoloured
# copies lie at 2 to 5 in DINOv2's features, and posts that quote each other at 2 to 3.
LEAST_DUPLICATE_RATIO = 2.6
CHANCE_DUPLICATES = 1e-4
# Random vectors score 2.5 to 7.5 among texts and images, and under 1% of the true rows do.
OUTLIER_DEVIATIONS = 2.5
# The median absolute deviation of a standard normal variable.
NORMAL_MAD = 0.6745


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


class Graph:
    """The `neighbours` and `distances` [N, k] of `points` [N, D], kept on the CPU.

    The search runs on the points' device. With `blocks`, row i is compared only with the rows
    that equal i modulo that number, which divides the time by it.
    """

    def __init__(
        self, points: Tensor, k: int = NEIGHBOURS, progress: Progress | None = None, blocks: int = 1
    ) -> None:
        k = min(k, len(points) // blocks - 1)
        self.points = points.cpu()
        self.distances = self.points.new_empty(len(points), k)
        self.neighbours = torch.empty(len(points), k, dtype=torch.long)
        for first in range(blocks):
            distances, places = knn(points[first::blocks], k, progress=progress)
            self.distances[first::blocks] = distances
            self.neighbours[first::blocks] = places.mul_(blocks).add_(first)

    @cached_property
    def weights(self) -> list[Tensor]:
        """The neighbours' shares [N, k] under a narrow and a wide kernel."""
        rise = self.distances.square() - self.distances[:, :1].square()
        unit = rise[:, -1].median().maximum(rise[:, -1].mean() / 10) + 1e-30
        return [(rise / (-width * unit)).softmax(1) for width in KERNEL_WIDTHS]

    @cached_property
    def whitening(self) -> Whitening:
        return whiten(self.points)

    @cached_property
    def duplicate_radii(self) -> Tensor:
        """The distance [N] up to which another row counts as a copy of each.

        In d dimensions, a ball r times smaller than the one that holds k neighbours holds k/r^d
        rows by chance. The radius keeps that to CHANCE_DUPLICATES.
        """
        k = self.distances.shape[1]
        inner, reach = self.distances[:, k // 3], self.distances[:, -1]
        growth = (reach / inner)[inner > 0].log().median().nan_to_num(0)
        inverse_dimension = growth / math.log((k + 1) / (k // 3 + 1))
        ratio = ((k / CHANCE_DUPLICATES) ** inverse_dimension).clamp(min=LEAST_DUPLICATE_RATIO)
        # More than k copies of one row would shrink its own reach.
        return reach.clamp(reach.median() / 2, reach.median()) / ratio

    @cached_property
    def duplicate_group(self) -> Tensor:
        """For each row [N], the first row of its group of duplicates, or -1."""
        rows, ranks = (self.distances <= self.duplicate_radii[:, None]).nonzero().T
        others = self.neighbours[rows, ranks]
        rows, others = torch.cat([rows, others]), torch.cat([others, rows])
        first = torch.arange(len(self.points))
        while (first[rows] != first[others]).any():
            first.scatter_reduce_(0, first[rows], first[others], "amin")
            while (first[first] != first).any():
                first = first[first]
        return torch.full_like(first, -1).index_put_((rows,), first[rows])

    def duplicates_in(self, test_points: Tensor) -> Tensor:
        """For each row [N], the row of `test_points` [M, D] that it duplicates, or -1."""
        distances, nearest = knn(self.points.to(test_points.device), 1, test_points)
        return nearest[:, 0].cpu().where(distances[:, 0].cpu() <= self.duplicate_radii, -1)

    def outlier_scores(self) -> Tensor:
        """How far [N] each row lies from its nearest neighbours, in robust standard deviations."""
        reach = self.distances[:, :5].mean(1).log()
        centre = reach[reach.isfinite()].median()
        spread = (reach - centre)[reach > centre].median() / NORMAL_MAD
        return ((reach - centre) / spread).nan_to_num(0, 0, 0)
