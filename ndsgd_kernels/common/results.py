"""Unfilled results of the clipping ops, for the fake kernels and the launchers."""

import torch
from torch import Tensor

from ndsgd_kernels.common.precision import accumulator, widest


def empty_squared_norms(samples: Tensor) -> Tensor:
    return samples.new_empty(samples.shape[0], dtype=widest(samples.device))


def empty_sums(grads: list[Tensor]) -> list[Tensor]:
    return [grad.new_empty(grad.shape[1:]) for grad in grads]


def empty_affine_grads(x: Tensor) -> tuple[Tensor, Tensor]:
    dweight = x.new_empty(x.shape[0], x.shape[2], dtype=accumulator(x.dtype))
    return dweight, torch.empty_like(dweight)


def empty_filters(x: Tensor, g: Tensor, kernel_size: list[int], groups: int) -> Tensor:
    return x.new_empty(g.shape[1], x.shape[1] // groups, *kernel_size)
