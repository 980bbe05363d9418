from torch import Tensor

from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.reference.affine_sample_grads import affine_sums


def affine_sample_grads(
    x: Tensor, g: Tensor, mean: Tensor | None, rstd: Tensor | None
) -> tuple[Tensor, Tensor]:
    return affine_sums(x, g, mean, rstd, accumulator(x.dtype))
