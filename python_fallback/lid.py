"""The Hill estimate of local intrinsic dimensionality. Arguments are as in `knn`, with k >= 2."""

import math

import torch
from torch import Tensor

from ndsgd_kernels.reference.knn import knn, knn_backward

NATIVE_METRICS = True


def lid(
    x: Tensor, reference: Tensor | None, k: int, metric: str = "euclidean"
) -> tuple[Tensor, Tensor, Tensor]:
    """The estimates [B, N], and the distances and indices of the search."""
    distances, indices = knn(x, reference, k, metric)
    return hill(distances), distances, indices


def lid_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    estimates: Tensor,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
    metric: str = "euclidean",
) -> tuple[Tensor, Tensor]:
    """What `knn_backward` returns, given `grad` [B, N] for the estimates."""
    by_distance = hill_backward(grad, estimates, distances)
    return knn_backward(by_distance, x, reference, distances, indices, to_reference, metric)


def hill(distances: Tensor) -> Tensor:
    """n / Σ log(r_k / r_i) over the n positive distances; NaN if the sum is zero or not finite."""
    farthest = distances[..., -1:]
    counts = (distances > 0) & farthest.isfinite()
    near, far = distances.where(counts, 1), farthest.where(counts, 1)
    # log1p keeps the digits of a ratio near 1; the difference of logs cannot overflow.
    close = far < 1e6 * near
    logs = torch.log1p((far - near) / near.where(close, far)).where(close, far.log() - near.log())
    total = logs.sum(-1)
    return (counts.sum(-1) / total.where(total > 0, 1)).where(total > 0, math.nan)


def hill_backward(grad: Tensor, estimates: Tensor, distances: Tensor) -> Tensor:
    """The gradient for the distances; zero in a row whose estimate is NaN, whatever `grad` is."""
    valid = ~estimates.isnan()
    counts = (distances > 0) & valid[..., None]
    n = counts.sum(-1, keepdim=True).clamp(min=1)
    slope = (grad.where(valid, 0) * estimates.where(valid, 0).square())[..., None] / n
    by_log = torch.cat([slope.expand_as(distances)[..., 1:], slope * (1 - n)], -1)
    return by_log.where(counts, 0) / distances.where(counts, 1)
