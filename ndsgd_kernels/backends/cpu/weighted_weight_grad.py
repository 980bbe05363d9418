import torch
from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.scaled_products import scaled_outer

SCALED_WIDTH = 192  # from which torch's bfloat16 product timed 10-40% faster, with its copy
AVX2_WIDTH = 256  # and from which its float32 product timed 10-20% faster than the AVX2 kernel


def has_faster_products(dtype: torch.dtype) -> bool:
    """Whether torch multiplies `dtype` with instructions that the kernels do not use."""
    return (
        dtype == torch.bfloat16
        and native().has_bfloat16_dot
        and bool(torch.backends.mkldnn.enabled)
    )


def weighted_weight_grad(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    width = min(a.shape[2], g.shape[2])
    is_avx2_float = a.dtype == torch.float32 and native().__name__.endswith("avx2")
    if (has_faster_products(a.dtype) and width >= SCALED_WIDTH) or (
        is_avx2_float and width >= AVX2_WIDTH
    ):
        return scaled_outer(a, g, weights)
    total = a.new_empty(a.shape[2], g.shape[2])
    native().weighted_weight_grad(a, g, weights, total)
    return total
