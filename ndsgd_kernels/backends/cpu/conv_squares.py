from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from python_fallback.results import empty_squares


def conv_squares(
    x: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    squares = empty_squares(x)
    native().conv_squares(x, g, kernel_size, stride, padding, dilation, groups, squares)
    return squares
