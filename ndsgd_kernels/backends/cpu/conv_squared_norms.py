from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.results import empty_squared_norms


def conv_squared_norms(
    x: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    squares = empty_squared_norms(x)
    native().conv_squared_norms(x, g, kernel_size, stride, padding, dilation, groups, squares)
    return squares
