"""A convolution as linear layers: one for each sample and group, over its patches."""

import math
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from ndsgd_kernels.backends.portable.numerics import samples_at_once


def patch_blocks(
    x: Tensor,
    g: Tensor,
    out: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """A few samples at a time: [b·groups, T, inputs·taps], [b·groups, T, outputs], and `out`."""
    axes, positions = len(kernel_size), math.prod(g.shape[2:])
    features, outputs = x.shape[1] // groups * math.prod(kernel_size), g.shape[1] // groups
    samples = samples_at_once(groups * features * (positions + outputs))
    for seen, grad, part in zip(*(t.split(samples) for t in (x, g, out)), strict=True):
        if any(padding):
            seen = F.pad(seen, [side for pad in reversed(padding) for side in (pad, pad)])
        for axis, (k, s, d) in enumerate(zip(kernel_size, stride, dilation, strict=True)):
            seen = seen.unfold(2 + axis, d * (k - 1) + 1, s)[..., ::d]
        seen = seen.movedim(tuple(range(2, 2 + axes)), tuple(range(-axes, 0)))
        layers = len(grad) * groups
        patches = seen.reshape(layers, features, positions)
        yield patches.mT, grad.reshape(layers, outputs, positions).mT, part
