"""Coordinates in which the features are uncorrelated, so that a linear fit has a closed form."""

from typing import NamedTuple

import torch
from torch import Tensor

from ndsgd_kernels.noisy_labels.auditing.candidates import CHUNK

# The covariance comes from about this many rows. Wider features keep only their leading axes.
SAMPLE = 16_384
MOST_AXES = 1024
# The ridge, in units of the mean variance, is RIDGE + RIDGE_PER_RATIO · D / N.
RIDGE = 0.05
RIDGE_PER_RATIO = 5.0


class Whitening(NamedTuple):
    """The whitened rows are (points - mean) @ matrix. They are never stored."""

    mean: Tensor  # [D]
    matrix: Tensor  # [D, at most MOST_AXES]
    squared_norms: Tensor  # [N]: of the whitened rows


def whiten(points: Tensor) -> Whitening:
    rows, width = points.shape
    mean = points.mean(0)
    sample = points[:: -(-rows // SAMPLE)] - mean
    if width <= MOST_AXES:
        variances, axes = torch.linalg.eigh((sample.T @ sample).double() / len(sample))
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _, singular, axes = torch.svd_lowrank(sample, min(MOST_AXES // 2, len(sample)), niter=1)
        variances = singular.square() / len(sample)
    ridge = variances.mean() * (RIDGE + RIDGE_PER_RATIO * len(variances) / rows)
    matrix = (axes / (variances + ridge).clamp(min=1e-30).sqrt()).float()
    norms = [((chunk - mean) @ matrix).square_().sum(1) for chunk in points.split(CHUNK)]
    return Whitening(mean, matrix, torch.cat(norms))
