from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from python_fallback.results import empty_squares


def sample_squares(grads: list[Tensor]) -> Tensor:
    squares = empty_squares(grads[0])
    native().sample_squares(grads, squares)
    return squares
