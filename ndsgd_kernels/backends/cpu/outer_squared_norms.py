from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.results import empty_squared_norms


def outer_squared_norms(a: Tensor, g: Tensor) -> Tensor:
    squares = empty_squared_norms(a)
    native().outer_squared_norms(a, g, squares)
    return squares
