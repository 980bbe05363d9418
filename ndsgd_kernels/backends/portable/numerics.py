"""Products in float32, and the scaling that keeps their squares in its range."""

import torch
from torch import Tensor

from ndsgd_kernels.common.precision import accumulator, widest

ELEMENTS_AT_ONCE = 1 << 25  # of scratch: 128 MB, and enough work to hide a launch
EXPONENT_BITS = {
    torch.float32: (torch.int32, 0xFF << 23),
    torch.float64: (torch.int64, 0x7FF << 52),
}


def samples_at_once(elements: int) -> int:
    """How many samples to take together when each needs this much scratch."""
    return max(1, ELEMENTS_AT_ONCE // max(1, elements))


def in_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """x [B, *S] as an exact product: values below 4, and a [B] power of two in the widest dtype."""
    dtype, wide = accumulator(x.dtype), widest(x.device)
    if not x.numel():
        return x.to(dtype, copy=True), x.new_ones(len(x), dtype=wide)
    peak = torch.linalg.vector_norm(x, torch.inf, list(range(1, x.ndim)), keepdim=True).to(dtype)
    (integers, exponent), tiny = EXPONENT_BITS[dtype], torch.finfo(dtype).tiny
    unit = (peak.view(integers) & exponent).view(dtype).clamp(tiny, 1 / tiny)
    return x / unit, unit.flatten().to(wide)


def on_tensor_cores(x: Tensor) -> bool:
    """Whether cuBLAS multiplies x as it is into float32, which a T4 does 8 times as fast."""
    return x.dtype == torch.float16 and x.is_cuda and not torch.version.hip


def products(a: Tensor, g: Tensor) -> Tensor:
    """[B, m, n] in at least float32, from [B, T, m] and [B, T, n]. `out` keeps autocast away."""
    out = a.new_empty(len(a), a.shape[2], g.shape[2], dtype=accumulator(a.dtype))
    if on_tensor_cores(a) and a.numel() and g.numel():
        return torch.bmm(a.mT, g, out_dtype=out.dtype, out=out)
    return torch.bmm(a.mT.to(out.dtype), g.to(out.dtype), out=out)
