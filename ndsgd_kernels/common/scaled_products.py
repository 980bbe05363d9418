"""Weighted gradients by torch's own products, on a scaled copy of the smaller operand."""

import torch
from torch import Tensor

from ndsgd_kernels.common.results import empty_filters

CUBLAS_WIDTH = 512  # from which a GPU's bfloat16 product outweighs the scaled copy that it needs


def scaled_outer(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    a, g = _scale_smaller(a, g, weights)
    total = a.new_empty(a.shape[2], g.shape[2])
    return torch.mm(a.flatten(0, 1).T, g.flatten(0, 1), out=total)  # `out` keeps autocast away


def scaled_conv(
    x: Tensor,
    g: Tensor,
    weights: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    dtype = x.dtype
    if not x.numel() or not g.numel():
        return empty_filters(x, g, kernel_size, groups).zero_()
    # In float16 the scaled copy could underflow. Without oneDNN, the CPU would sum in bfloat16.
    if dtype == torch.float16 or (dtype == torch.bfloat16 and x.is_cpu and not _has_onednn_bf16()):
        x, g = x.float(), g.float()
    x, g = _scale_smaller(x, g, weights)
    filters = empty_filters(x, g, kernel_size, groups)
    settings = stride, padding, dilation, False, [0] * len(stride), groups, [False, True, False]
    total = torch.ops.aten.convolution_backward.default(g, x, filters, None, *settings)[1]
    return total.to(dtype).contiguous()


def scale_samples(tensor: Tensor, weights: Tensor) -> Tensor:
    """Multiply in the weights' precision, where small weights do not underflow."""
    per_sample = weights.view(-1, *[1] * (tensor.ndim - 1))
    return torch.mul(tensor, per_sample, out=torch.empty_like(tensor))


def _scale_smaller(x: Tensor, g: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    if x.numel() < g.numel():
        return scale_samples(x, weights), g
    return x, scale_samples(g, weights)


def _has_onednn_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
