"""`conv_squares(...)`: the squared norms of `conv_sample_grads`, without storing the gradients."""

from typing import Any

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.ops.conv_sample_grads import GEOMETRY, check_convolution
from ndsgd_kernels.ops.library import define
from python_fallback.results import empty_squares


def _run(x: Tensor, g: Tensor, *settings: Any) -> Tensor:
    check_convolution(x, g, *settings)
    return backends.kernels("conv_squares", x.device).conv_squares(x, g, *settings)


def _fake(x: Tensor, g: Tensor, *settings: Any) -> Tensor:
    check_convolution(x, g, *settings)
    return empty_squares(x)


conv_squares = define(f"conv_squares(Tensor x, Tensor g, {GEOMETRY}) -> Tensor", _run, _fake)
