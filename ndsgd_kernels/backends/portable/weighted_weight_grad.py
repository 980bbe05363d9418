import torch
from torch import Tensor

from ndsgd_kernels.backends.portable import numerics
from ndsgd_kernels.backends.portable.numerics import in_range, products
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.common.scaled_products import CUBLAS_WIDTH, scaled_outer

FLOAT16_PEAK = 2.0**13  # times a value below 4, it still fits


def weighted_weight_grad(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    if a.dtype == torch.bfloat16 and min(a.shape[2], g.shape[2]) >= CUBLAS_WIDTH:
        return scaled_outer(a, g, weights)
    if numerics.on_tensor_cores(a):
        return _in_two_halves(a, g, weights)
    dtype = accumulator(a.dtype)
    return scaled_outer(a.to(dtype), g.to(dtype), weights).to(a.dtype)


def _in_two_halves(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    """The weighted g, moved to the top of float16's range, is the sum of two float16 tensors."""
    scaled, unit = in_range((g * weights.float()[:, None, None]).flatten(0, 1)[None])
    high = scaled.mul_(FLOAT16_PEAK).half()
    low = scaled.sub_(high).half()
    rows = a.flatten(0, 1)[None]
    total = products(rows, high).add_(products(rows, low))[0]
    return total.mul_((unit / FLOAT16_PEAK).float()).half()
