"""Local estimates of the intrinsic dimension, and one estimate for a whole data set."""

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ndsgd_kernels.common.arrays import Array, as_floats, as_numpy, takes_arrays
from ndsgd_kernels.common.precision import widest
from ndsgd_kernels.common.progress import Progress
from ndsgd_kernels.ops.lid import estimate
from ndsgd_kernels.ops.search import Metric, search

Estimator = Literal["hill", "mle", "unbiased", "moments"]
Pooling = Literal["arithmetic", "harmonic"]

# What each variant of the Hill estimate takes off the number of neighbours.
CORRECTIONS = {"mle": 1, "unbiased": 2}


@takes_arrays
def local_dimension(
    x: Tensor,
    k: int = 20,
    reference: Array | None = None,
    batched: bool = False,
    *,
    estimator: Estimator = "hill",
    metric: Metric = "euclidean",
    batch: Array | None = None,
    reference_batch: Array | None = None,
    progress: Progress | None = None,
) -> Tensor:
    """`lid` with a choice of estimator: [N]. With S = Σ log(r_k / r_i) and m the mean distance:

    - "hill": k / S, which is `lid`;
    - "mle": (k - 1) / S, of Levina and Bickel;
    - "unbiased": (k - 2) / S;
    - "moments": m / (r_k - m).

    Neighbours at distance zero do not count. A row with no estimate gets NaN and a zero gradient.
    """
    if estimator not in get_args(Estimator):
        raise ValueError(f"estimator must be one of {get_args(Estimator)}, got {estimator!r}")
    if estimator == "unbiased" and k == 2:
        raise ValueError("k must be at least 3 for estimator='unbiased', got 2")
    estimates, distances = search(
        estimate, x, k, reference, batched, metric, batch, reference_batch, progress
    )
    if estimator == "moments":
        estimates = _moments(distances, ~estimates.isnan(), squared=metric == "cosine")
    elif estimator != "hill":
        count = (distances > 0).sum(-1).to(estimates.dtype)
        factor = 1 - CORRECTIONS[estimator] / count.clamp(min=1)
        estimates = (estimates * factor).where(factor > 0, math.nan)
    return estimates


def _moments(distances: Tensor, valid: Tensor, squared: bool) -> Tensor:
    distances = distances.where(valid[..., None], 1)
    if squared:
        distances = distances.where(distances > 0, 1).sqrt().where(distances > 0, 0)
    farthest = distances[..., -1:]
    gaps = ((farthest - distances) / farthest).where(distances > 0, 0).sum(-1)
    return (distances / farthest).sum(-1) / gaps.where(valid, math.nan)


def pooled_dimension(estimates: Array, pooling: Pooling = "arithmetic") -> Any:
    """The mean of local `estimates`, [..., N], skipping NaN: [...], and NaN where all are."""
    if pooling not in get_args(Pooling):
        raise ValueError(f"pooling must be one of {get_args(Pooling)}, got {pooling!r}")
    values = as_floats("estimates", estimates)
    valid = ~values.isnan()
    if pooling == "arithmetic":
        mean = values.where(valid, 0).sum(-1) / valid.sum(-1)
    else:
        mean = valid.sum(-1) / values.where(valid, math.inf).reciprocal().where(valid, 0).sum(-1)
    return mean if isinstance(estimates, Tensor) else as_numpy(mean)


@takes_arrays
def intrinsic_dimension(
    x: Tensor,
    k: int = 20,
    batched: bool = False,
    *,
    estimator: Estimator = "mle",
    pooling: Pooling = "harmonic",
    metric: Metric = "euclidean",
    progress: Progress | None = None,
) -> Tensor:
    """One estimate for the data set `x`, [N, D]: a scalar, or [...] if `batched`.

    The defaults give the maximum-likelihood estimate.
    """
    pooled_dimension(torch.empty(0), pooling)  # refuse a wrong name before a long search
    estimates = local_dimension(
        x, k, batched=batched, estimator=estimator, metric=metric, progress=progress
    )
    return pooled_dimension(estimates, pooling)


@takes_arrays
def two_nn(
    x: Tensor,
    discard: float = 0.1,
    batched: bool = False,
    *,
    metric: Metric = "euclidean",
    progress: Progress | None = None,
) -> Tensor:
    """The TwoNN estimate of Facco et al. for `x`, [N, D]: a scalar, or [...] if `batched`.

    It is the slope of -log(1 - F) against log(r_2 / r_1), where F is the ratios' empirical
    distribution, without the share `discard` of highest ratios. Rows with a duplicate are skipped.
    """
    if not 0 < discard < 1:
        raise ValueError(f"discard must be above 0 and below 1, got {discard}")
    estimates, distances = search(estimate, x, 2, None, batched, metric, None, None, progress)
    valid = (distances[..., 0] > 0) & distances[..., 1].isfinite()
    # For k = 2 the Hill estimate is 2 / log(r_2 / r_1), and NaN where the two are equal.
    logs = 2 / estimates.where(~estimates.isnan(), math.inf)
    logs = logs.where(valid, math.inf).sort().values
    count = valid.sum(-1, keepdim=True).to(widest(x.device))
    rank = torch.arange(1, x.shape[-2] + 1, device=x.device)
    kept = (rank <= count * (1 - discard)) & (rank < count)
    logs, heights = logs.where(kept, 0), -torch.log1p(-rank / count).where(kept, 0)
    return ((logs * heights).sum(-1) / logs.square().sum(-1)).to(estimates.dtype)
