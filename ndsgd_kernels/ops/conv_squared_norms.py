"""The squared norms of `conv_sample_grads`, without storing the gradients."""

from typing import Any

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.results import empty_squared_norms
from ndsgd_kernels.ops.conv_sample_grads import GEOMETRY, check_convolution
from ndsgd_kernels.ops.library import define_direct


def _run(x: Tensor, g: Tensor, *settings: Any) -> Tensor:
    check_convolution(x, g, *settings)
    return backends.kernels("conv_squared_norms", x.device).conv_squared_norms(x, g, *settings)


def _fake(x: Tensor, g: Tensor, *settings: Any) -> Tensor:
    check_convolution(x, g, *settings)
    return empty_squared_norms(x)


conv_squared_norms = define_direct(
    f"conv_squared_norms(Tensor x, Tensor g, {GEOMETRY}) -> Tensor", _run, _fake
)
