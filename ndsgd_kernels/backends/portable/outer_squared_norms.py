import torch
from torch import Tensor

from ndsgd_kernels.backends.portable import numerics
from ndsgd_kernels.backends.portable.numerics import in_range, products, samples_at_once
from ndsgd_kernels.backends.portable.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.common.precision import widest
from ndsgd_kernels.reference import outer_squared_norms as formula

FLOAT64_COST = 32  # of a multiplication on a T4, in float32 multiplications


def outer_squared_norms(a: Tensor, g: Tensor) -> Tensor:
    """Forms each sample's gradient, which takes the arithmetic of the batch's weight gradient.

    The Gram form loses its digits in float32 when the positions cancel, and redoing those samples
    would mean waiting for the device. So it serves only where it is cheaper even in float64.
    """
    positions, m, n = *a.shape[1:], g.shape[2]
    if positions == 1:
        return sample_squared_norms([a]) * sample_squared_norms([g])
    if widest(a.device) == torch.float64 and FLOAT64_COST * positions * (m + n) < m * n:
        return formula.outer_squared_norms(a, g)
    samples = samples_at_once(m * n + positions * (m + n))
    return torch.cat(list(map(_product_squares, a.split(samples), g.split(samples))))


def _product_squares(a: Tensor, g: Tensor) -> Tensor:
    unit: Tensor | float = 1.0
    if not numerics.on_tensor_cores(a):  # no product of float16 has a square beyond float32
        (a, a_unit), (g, g_unit) = in_range(a), in_range(g)
        unit = a_unit * g_unit
    rows = torch.linalg.vector_norm(products(a, g), dim=2).to(widest(a.device))
    return rows.square_().sum(1) * unit * unit
