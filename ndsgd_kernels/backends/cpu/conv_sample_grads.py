from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.results import empty_squared_norms
from ndsgd_kernels.reference.conv_sample_grads import empty_grads


def conv_sample_grads(
    x: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> tuple[Tensor, Tensor]:
    results = empty_grads(x, g, kernel_size, groups), empty_squared_norms(x)
    native().conv_sample_grads(x, g, kernel_size, stride, padding, dilation, groups, *results)
    return results
