from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.results import empty_sums


def weighted_sum(grads: list[Tensor], weights: Tensor) -> list[Tensor]:
    sums = empty_sums(grads)
    native().weighted_sum(grads, weights, sums)
    return sums
