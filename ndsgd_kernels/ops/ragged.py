"""A search within each of many sets of unequal size, whose rows stand in one array."""

import math
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.ops.search import empty_neighbours


def knn(
    kernels: Any,
    x: Tensor,
    reference: Tensor | None,
    k: int,
    metric: str,
    batch: Tensor,
    reference_batch: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Distances and indices, [N, k], for `x`, [N, D], in the rows of the same set."""
    x, batch, x_order = _grouped(x, batch)
    y_batch, y_order = batch, x_order
    if reference is not None and reference_batch is not None:
        reference, y_batch, y_order = _grouped(reference, reference_batch)
    sets = batch.unique_consecutive()
    ends = [
        torch.searchsorted(ids, sets, right=right)
        for ids in (batch, y_batch)
        for right in (False, True)
    ]
    # A row for each set: where its queries begin and end, and where its reference rows do.
    ranges = torch.stack(ends, 1)
    if hasattr(kernels, "knn_ragged"):
        distances, indices = kernels.knn_ragged(x, reference, k, metric, ranges)
    else:
        distances, indices = _padded(kernels, x, reference, k, metric, ranges)
    if y_order is not None:
        indices = y_order[indices].where(indices >= 0, -1)
    if x_order is not None:
        distances, indices = (t.index_copy(0, x_order, t) for t in (distances, indices))
    return distances, indices


def _grouped(points: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The rows and their ids in the order of the ids, and that order unless they were in it."""
    ids = ids.long().contiguous()
    if (ids[:-1] <= ids[1:]).all():
        return points, ids, None
    ids, order = ids.sort(stable=True)
    return points[order], ids, order


def _padded(
    kernels: Any, x: Tensor, reference: Tensor | None, k: int, metric: str, ranges: Tensor
) -> tuple[Tensor, Tensor]:
    """Searches sets within a factor of two in size together, filled up with rows of NaN, which are
    nobody's neighbour."""
    distances, indices = empty_neighbours(x, k)
    sizes = ranges[:, 1::2] - ranges[:, ::2]
    classes = sizes.clamp(min=1).double().log2().ceil()
    for size_class in classes.unique(dim=0):
        chosen = (classes == size_class).all(1)
        some, (rows, points) = ranges[chosen], sizes[chosen].amax(0).tolist()
        queries, real, where = _stacked(
            x, some[:, :2], rows if reference is not None else max(rows, k + 1)
        )
        y = None if reference is None else _stacked(reference, some[:, 2:], max(points, k))[0]
        near, local = kernels.knn(queries, y, k, metric)
        distances[where] = near[real]
        indices[where] = (local + some[:, 2, None, None]).where(local >= 0, -1)[real]
    return distances, indices


def _stacked(points: Tensor, ranges: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sets as [S, size, D], which of those rows are real, and where those came from."""
    rows = ranges[:, :1] + torch.arange(size, device=points.device)
    real = rows < ranges[:, 1:]
    stack = points.new_full((*rows.shape, points.shape[1]), math.nan)
    stack[real] = points[where := rows[real]]
    return stack, real, where
