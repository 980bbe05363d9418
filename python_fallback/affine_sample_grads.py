from torch import Tensor

from ndsgd_kernels.common.precision import accumulator


def affine_sample_grads(
    x: Tensor, g: Tensor, mean: Tensor | None, rstd: Tensor | None
) -> tuple[Tensor, Tensor]:
    dtype = accumulator(x.dtype)
    normalised = x.double()
    if mean is not None:
        normalised = normalised - mean
    if rstd is not None:
        normalised = normalised * rstd
    dweight, dbias = (g * normalised).sum(1), g.double().sum(1)
    return dweight.to(dtype).contiguous(), dbias.to(dtype).contiguous()
