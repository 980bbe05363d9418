from torch import Tensor

from ndsgd_kernels.backends.cpu import native


def weighted_outer(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    total = a.new_empty(a.shape[2], g.shape[2])
    native().weighted_outer(a, g, weights, total)
    return total
