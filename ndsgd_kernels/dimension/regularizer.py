"""LID as a term of the loss."""

import math

from torch import Tensor

from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.ops.library import check_floats
from ndsgd_kernels.ops.lid import lid
from ndsgd_kernels.ops.search import Metric


def lid_regularizer(
    features: Tensor, k: int = 20, target: float | None = None, *, metric: Metric = "euclidean"
) -> Tensor:
    """The mean of log LID over a batch of `features`, [B, ...], each sample flattened.

    Add it to a loss to compress the representation, or subtract it to resist collapse. With a
    `target` it is the mean of (log LID - log target)² instead. Samples without an estimate are
    skipped, and if none has one the result is zero.
    """
    if target is not None and not 0 < target < math.inf:
        raise ValueError(f"target must be positive and finite, got {target}")
    estimates = batch_lid(features, k, metric)
    valid = ~estimates.isnan()
    logs = estimates.where(valid, target or 1).log()
    terms = logs if target is None else (logs - math.log(target)).square()
    return terms.where(valid, 0).sum() / valid.sum().clamp(min=1)


def batch_lid(features: Tensor, k: int, metric: Metric = "euclidean") -> Tensor:
    """Each sample's LID within its batch. A short batch, as an epoch's last may be, lowers k."""
    check_floats("features", features)
    if features.ndim == 0:
        raise ValueError("features must have shape [B, ...], got a scalar")
    points = features.reshape(len(features), math.prod(features.shape[1:]))
    if len(points) < 3:
        return points[:, :0].sum(1, dtype=accumulator(points.dtype)) + math.nan  # keeps the graph
    return lid(points, min(k, len(points) - 1), metric=metric)
