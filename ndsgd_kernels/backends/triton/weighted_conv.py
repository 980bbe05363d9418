import torch
from torch import Tensor

from python_fallback.results import empty_filters


def weighted_conv(
    x: Tensor,
    g: Tensor,
    weights: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """cuDNN's weight gradient of a scaled copy, so it obeys the TF32 flags as a plain one does."""
    dtype = x.dtype
    if not x.numel() or not g.numel():
        return empty_filters(x, g, kernel_size, groups).zero_()
    if dtype == torch.float16:  # in which the scaled copy could underflow
        x, g = x.float(), g.float()
    x, g = (_scaled(x, weights), g) if x.numel() < g.numel() else (x, _scaled(g, weights))
    filters = empty_filters(x, g, kernel_size, groups)
    settings = stride, padding, dilation, False, [0] * len(stride), groups, [False, True, False]
    total = torch.ops.aten.convolution_backward.default(g, x, filters, None, *settings)[1]
    return total.to(dtype).contiguous()


def _scaled(tensor: Tensor, weights: Tensor) -> Tensor:
    weights = weights.view(-1, *[1] * (tensor.ndim - 1))
    return torch.mul(tensor, weights, out=torch.empty_like(tensor))
