import functools
import itertools

import torch
from torch import Tensor

from ndsgd_kernels.common.results import empty_filters
from ndsgd_kernels.reference.conv_sample_grads import tap_grads
from ndsgd_kernels.reference.conv_squared_norms import sample_blocks
from ndsgd_kernels.reference.weighted_sum import wide_sum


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
    total = empty_filters(x, g, kernel_size, groups)
    for index, tap in enumerate(itertools.product(*map(range, kernel_size))):
        parts = (
            wide_sum(tap_grads(x_part, g_part, tap, stride, padding, dilation, groups), share)
            for x_part, g_part, share in sample_blocks(x, g, weights, groups)
        )
        total.flatten(2)[..., index] = functools.reduce(torch.add, parts)
    return total
