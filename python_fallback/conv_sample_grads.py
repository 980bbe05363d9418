import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.reference.sample_squared_norms import sample_squared_norms


def empty_grads(x: Tensor, g: Tensor, kernel_size: list[int], groups: int) -> Tensor:
    """[B, Cout, Cin/groups, *k], stored as [B, Cin/groups, *k, Cout] on every backend."""
    shape = x.shape[0], g.shape[1], x.shape[1] // groups, *kernel_size
    order = 0, *range(2, len(shape)), 1
    return torch.empty_permuted(shape, order, dtype=accumulator(x.dtype), device=x.device)


def tap_grads(
    x: Tensor,
    g: Tensor,
    tap: tuple[int, ...],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """The float64 [B, Cout, Cin/groups] gradients of the weights at one place in the kernel."""
    padded = F.pad(x, [side for pad in reversed(padding) for side in (pad, pad)])
    axes = zip(tap, dilation, stride, g.shape[2:], strict=True)
    seen = padded[:, :, *(slice(k * d, k * d + s * size, s) for k, d, s, size in axes)]
    seen, g = (
        t.double().flatten(2).unflatten(1, (groups, t.shape[1] // groups)) for t in (seen, g)
    )
    return (g @ seen.mT).flatten(1, 2)


def conv_sample_grads(
    x: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> tuple[Tensor, Tensor]:
    grads = empty_grads(x, g, kernel_size, groups)
    for index, tap in enumerate(itertools.product(*map(range, kernel_size))):
        grads.flatten(3)[..., index] = tap_grads(x, g, tap, stride, padding, dilation, groups)
    return grads, sample_squared_norms([grads])
