"""Fused per-sample clipping and exact neighbour search for training on noisy labels."""

from ndsgd_kernels.backends import backend
from ndsgd_kernels.ops.clip_accumulate import clip_accumulate
from ndsgd_kernels.ops.knn import knn
from ndsgd_kernels.ops.lid import lid
from ndsgd_kernels.ops.per_sample_norms import per_sample_norms

__all__ = [
    "backend",
    "clip_accumulate",
    "knn",
    "lid",
    "per_sample_norms",
]
