import math

from torch import Tensor


def rows(grad: Tensor) -> Tensor:
    """[B, ...] as a float64 [B, N]."""
    return grad.reshape(grad.shape[0], math.prod(grad.shape[1:])).double()


def sample_squares(grads: list[Tensor]) -> Tensor:
    first, *others = (rows(grad).square().sum(1) for grad in grads)
    return sum(others, first)
