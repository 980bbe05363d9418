import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ndsgd_kernels.common.precision import widest

ELEMENTS_AT_ONCE = 1 << 22


def row_blocks(grad: Tensor, *alongside: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """[B, ...] as [b, N] blocks in the widest dtype, each with its share of `alongside`."""
    size = math.prod(grad.shape[1:])
    samples = max(1, ELEMENTS_AT_ONCE // max(1, size))
    for block, *rest in zip(*(t.split(samples) for t in (grad, *alongside)), strict=True):
        yield block.reshape(len(block), size).to(widest(grad.device)), *rest


def sample_squared_norms(grads: list[Tensor]) -> Tensor:
    squares = [torch.cat([rows.square().sum(1) for (rows,) in row_blocks(g)]) for g in grads]
    return torch.stack(squares).sum(0)
