import functools
import itertools

import torch
from torch import Tensor

from python_fallback.conv_sample_grads import tap_grads
from python_fallback.conv_squares import sample_blocks
from python_fallback.results import empty_filters
from python_fallback.weighted_sum import wide_sum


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
