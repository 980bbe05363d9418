from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.results import empty_squared_norms


def sample_squared_norms(grads: list[Tensor]) -> Tensor:
    squares = empty_squared_norms(grads[0])
    native().sample_squared_norms(grads, squares)
    return squares
