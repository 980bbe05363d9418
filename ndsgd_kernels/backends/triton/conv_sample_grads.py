from torch import Tensor

from ndsgd_kernels.backends.triton.layer import convolution
from ndsgd_kernels.backends.triton.products import layer_grads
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
    layers = convolution(x, g, kernel_size, stride, padding, dilation, groups)
    grads = empty_grads(x, g, kernel_size, groups)
    return grads, layer_grads(layers, grads)
