import functools

import torch
from torch import Tensor

from ndsgd_kernels.reference.sample_squared_norms import row_blocks


def wide_sum(grad: Tensor, weights: Tensor) -> Tensor:
    """Σ_b w_b·g_b in the widest dtype."""
    # Not a matrix product: BLAS may skip a zero weight, and with it a NaN or an infinity.
    parts = ((rows * share).sum(0) for rows, share in row_blocks(grad, weights[:, None]))
    return functools.reduce(torch.add, parts).view(grad.shape[1:])


def weighted_sum(grads: list[Tensor], weights: Tensor) -> list[Tensor]:
    return [wide_sum(grad, weights).to(grad.dtype) for grad in grads]
