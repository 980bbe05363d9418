"""Fused per-sample clipping and exact neighbour search for training on noisy labels."""

from ndsgd_kernels.backends import backend

__all__ = [
    "backend",
]
