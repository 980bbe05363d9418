from torch import Tensor

from ndsgd_kernels.backends.portable.numerics import in_range
from ndsgd_kernels.backends.portable.sample_squared_norms import scaled_squares


def per_sample_norms(grads: list[Tensor]) -> Tensor:
    totals, units = scaled_squares(grads)
    pieces, unit = in_range((totals.sqrt() * units).T)
    return pieces.square_().sum(1).sqrt() * unit
