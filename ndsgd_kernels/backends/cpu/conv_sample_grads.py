from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from python_fallback.conv_sample_grads import empty_grads
from python_fallback.results import empty_squares


def conv_sample_grads(
    x: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> tuple[Tensor, Tensor]:
    results = empty_grads(x, g, kernel_size, groups), empty_squares(x)
    native().conv_sample_grads(x, g, kernel_size, stride, padding, dilation, groups, *results)
    return results
