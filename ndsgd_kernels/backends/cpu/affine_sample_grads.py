from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.results import empty_affine_grads


def affine_sample_grads(
    x: Tensor, g: Tensor, mean: Tensor | None, rstd: Tensor | None
) -> tuple[Tensor, Tensor]:
    results = empty_affine_grads(x)
    native().affine_sample_grads(x, g, mean, rstd, *results)
    return results
