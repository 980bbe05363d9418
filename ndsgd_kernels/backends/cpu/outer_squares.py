from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from python_fallback.results import empty_squares


def outer_squares(a: Tensor, g: Tensor) -> Tensor:
    squares = empty_squares(a)
    native().outer_squares(a, g, squares)
    return squares
