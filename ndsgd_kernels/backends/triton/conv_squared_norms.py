from torch import Tensor

from ndsgd_kernels.backends.triton.layer import convolution
from ndsgd_kernels.backends.triton.products import layer_squares


def conv_squared_norms(
    x: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    return layer_squares(convolution(x, g, kernel_size, stride, padding, dilation, groups))
