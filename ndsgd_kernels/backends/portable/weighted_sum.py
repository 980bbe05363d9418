import functools
import math

import torch
from torch import Tensor

from ndsgd_kernels.backends.portable.numerics import samples_at_once
from ndsgd_kernels.common.precision import accumulator

TINY = 2.0**-64


def weighted_sum(grads: list[Tensor], weights: Tensor) -> list[Tensor]:
    sums = unrounded_sums(grads, weights)
    return [total.to(grad.dtype) for total, grad in zip(sums, grads, strict=True)]


def unrounded_sums(grads: list[Tensor], weights: Tensor) -> list[Tensor]:
    """The sums in at least float32."""
    factors = {dtype: _factors(weights, dtype) for dtype in {accumulator(g.dtype) for g in grads}}
    return [_sum(grad, factors[accumulator(grad.dtype)]) for grad in grads]


def _factors(weights: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The weight of a huge gradient is below float32's range, so it is applied in two steps."""
    if weights.itemsize <= dtype.itemsize:
        return [weights.to(dtype)]
    first = torch.where(weights.abs() < TINY, TINY, 1.0).to(dtype)
    return [first, (weights / first).to(dtype)]


def _sum(grad: Tensor, factors: list[Tensor]) -> Tensor:
    # Not a matrix product: BLAS may skip a zero weight, and with it a NaN or an infinity.
    tensors = grad, *(factor.view(-1, *[1] * (grad.ndim - 1)) for factor in factors)
    samples = samples_at_once(math.prod(grad.shape[1:]))
    blocks = zip(*(tensor.split(samples) for tensor in tensors), strict=True)
    parts = (functools.reduce(torch.mul, block).sum(0) for block in blocks)
    return functools.reduce(torch.add, parts).contiguous()
