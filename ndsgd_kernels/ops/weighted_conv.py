"""`weighted_conv(x, g, weights, kernel_size, stride, padding, dilation, groups)`.

The weighted sum of what `conv_sample_grads` gives, contiguous and in the inputs' dtype.
"""

from typing import Any

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.results import empty_filters
from ndsgd_kernels.ops.checks import check_weights
from ndsgd_kernels.ops.conv_sample_grads import GEOMETRY, check_convolution
from ndsgd_kernels.ops.library import define_direct


def _check(x: Tensor, g: Tensor, weights: Tensor, *settings: Any) -> None:
    check_convolution(x, g, *settings)
    check_weights(weights, "x", x)


def _run(x: Tensor, g: Tensor, weights: Tensor, *settings: Any) -> Tensor:
    _check(x, g, weights, *settings)
    return backends.kernels("weighted_conv", x.device).weighted_conv(x, g, weights, *settings)


def _fake(x: Tensor, g: Tensor, weights: Tensor, *settings: Any) -> Tensor:
    _check(x, g, weights, *settings)
    kernel_size, *_, groups = settings
    return empty_filters(x, g, kernel_size, groups)


weighted_conv = define_direct(
    f"weighted_conv(Tensor x, Tensor g, Tensor weights, {GEOMETRY}) -> Tensor", _run, _fake
)
