import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ndsgd_kernels.backends.portable.numerics import ELEMENTS_AT_ONCE, in_range, samples_at_once

JOINED = 64  # small tensors that are copied into one, to share its launches


def sample_squared_norms(grads: list[Tensor]) -> Tensor:
    totals, units = scaled_squares(grads)
    return (totals * units * units).sum(0)


def scaled_squares(grads: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Totals and units, each [pieces, B]. A piece's squared norm is total·unit²."""
    totals, units = [], []
    for piece in _pieces(grads):
        for block in piece.split(samples_at_once(math.prod(piece.shape[1:]))):
            scaled, unit = in_range(block)
            totals.append(scaled.square_().sum(list(range(1, block.ndim))).to(unit.dtype))
            units.append(unit)
    batch = len(grads[0])
    shape = -1 if batch else 0, batch
    return torch.cat(totals).view(shape), torch.cat(units).view(shape)


def _pieces(grads: list[Tensor]) -> Iterator[Tensor]:
    small = []
    for grad in grads:
        if grad.numel() * JOINED > ELEMENTS_AT_ONCE:
            yield grad[..., None]
        else:
            small.append(grad[..., None].flatten(1))
    for start in range(0, len(small), JOINED):
        some = small[start : start + JOINED]
        yield torch.cat(some, 1) if len(some) > 1 else some[0]
