import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ndsgd_kernels.reference.conv_sample_grads import tap_grads
from ndsgd_kernels.reference.sample_squared_norms import ELEMENTS_AT_ONCE


def sample_blocks(
    x: Tensor, g: Tensor, alongside: Tensor, groups: int
) -> Iterator[tuple[Tensor, ...]]:
    """The three tensors, in blocks of as many samples as one tap's gradients have room for."""
    samples = max(1, ELEMENTS_AT_ONCE // (1 + g.shape[1] * x.shape[1] // groups))
    return zip(*(tensor.split(samples) for tensor in (x, g, alongside)), strict=True)


def conv_squared_norms(
    x: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    squares = x.new_zeros(x.shape[0], dtype=torch.float64)
    for x_part, g_part, total in sample_blocks(x, g, squares, groups):
        for tap in itertools.product(*map(range, kernel_size)):
            grads = tap_grads(x_part, g_part, tap, stride, padding, dilation, groups)
            total += grads.square().sum((1, 2))
    return squares
