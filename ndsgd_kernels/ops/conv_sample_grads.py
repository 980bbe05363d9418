"""`conv_sample_grads(x, g, kernel_size, stride, padding, dilation, groups)`.

From a convolution's input x [B, Cin, *S] and output gradient g [B, Cout, *S'], each sample's weight
gradient [B, Cout, Cin/groups, *k], stored with Cout last, and its squared norm.
"""

from typing import Any

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.results import empty_squared_norms
from ndsgd_kernels.ops.checks import check_pair
from ndsgd_kernels.ops.library import define_direct
from ndsgd_kernels.reference.conv_sample_grads import empty_grads

GEOMETRY = "int[] kernel_size, int[] stride, int[] padding, int[] dilation, int groups"
MAX_SETTING = 1 << 30


def check_convolution(
    x: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> None:
    check_pair("x", x, g)
    axes = x.ndim - 2
    if not 1 <= axes <= 3:
        raise ValueError(f"x must be [B, Cin, *S] with 1 to 3 spatial axes, got {list(x.shape)}")
    for name, values, least in (
        ("kernel_size", kernel_size, 1),
        ("stride", stride, 1),
        ("padding", padding, 0),
        ("dilation", dilation, 1),
    ):
        if len(values) != axes or min(values) < least or max(values) > MAX_SETTING:
            raise ValueError(f"{name} must be {axes} numbers in [{least}, 2**30], got {values}")
    settings = zip(x.shape[2:], kernel_size, stride, padding, dilation, strict=True)
    output = tuple((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in settings)
    if g.shape[2:] != output or g.shape[0] != x.shape[0] or 0 in output:
        expected = ", ".join(map(str, (x.shape[0], "Cout", *output)))
        raise ValueError(f"g must be [{expected}] and have positions, got {list(g.shape)}")
    if groups < 1 or x.shape[1] % groups or g.shape[1] % groups:
        raise ValueError(f"groups must divide {x.shape[1]} and {g.shape[1]} channels, got {groups}")


def _run(x: Tensor, g: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    check_convolution(x, g, *settings)
    return backends.kernels("conv_sample_grads", x.device).conv_sample_grads(x, g, *settings)


def _fake(x: Tensor, g: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    check_convolution(x, g, *settings)
    kernel_size, *_, groups = settings
    return empty_grads(x, g, kernel_size, groups), empty_squared_norms(x)


conv_sample_grads = define_direct(
    f"conv_sample_grads(Tensor x, Tensor g, {GEOMETRY}) -> (Tensor, Tensor)", _run, _fake
)
