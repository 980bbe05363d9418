import torch
from torch import Tensor

from ndsgd_kernels.reference.sample_squared_norms import row_blocks, sample_squared_norms


def per_sample_norms(grads: list[Tensor]) -> Tensor:
    """The norms in the widest dtype, right even where their squares are out of float64's range."""
    squares = sample_squared_norms(grads)
    unit = torch.ones_like(squares)
    if any(grad.dtype == torch.float64 for grad in grads):
        unit = unit.masked_fill(squares.isinf(), 2.0**600).masked_fill(squares < 1e-280, 2.0**-600)
        squares = torch.stack([_squares_in(unit, grad) for grad in grads]).sum(0)
    zero = squares == 0  # where the root's derivative is infinite
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0) * unit


def _squares_in(unit: Tensor, grad: Tensor) -> Tensor:
    blocks = row_blocks(grad, unit[:, None])
    return torch.cat([(rows / their_unit).square().sum(1) for rows, their_unit in blocks])
