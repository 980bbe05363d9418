from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.results import empty_sums


def clip_accumulate(
    grads: list[Tensor], max_grad_norm: float, std: float, state: Tensor | None
) -> list[Tensor]:
    sums = empty_sums(grads)
    native().clip_accumulate(grads, max_grad_norm, std, state, sums)
    return sums
