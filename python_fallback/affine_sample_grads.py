import torch
from torch import Tensor

from ndsgd_kernels.common.precision import accumulator


def affine_sample_grads(
    x: Tensor, g: Tensor, mean: Tensor | None, rstd: Tensor | None
) -> tuple[Tensor, Tensor]:
    return affine_sums(x, g, mean, rstd, torch.float64)


def affine_sums(
    x: Tensor, g: Tensor, mean: Tensor | None, rstd: Tensor | None, working: torch.dtype
) -> tuple[Tensor, Tensor]:
    dtype = accumulator(x.dtype)
    normalised = x.to(working)
    if mean is not None:
        normalised = normalised - mean
    if rstd is not None:
        normalised = normalised * rstd
    dweight, dbias = (g * normalised).sum(1), g.sum(1, dtype=working)
    return dweight.to(dtype).contiguous(), dbias.to(dtype).contiguous()
