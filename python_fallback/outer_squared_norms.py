import torch
from torch import Tensor

from ndsgd_kernels.reference.sample_squared_norms import ELEMENTS_AT_ONCE


def outer_squared_norms(a: Tensor, g: Tensor) -> Tensor:
    positions, m, n = *a.shape[1:], g.shape[2]
    samples = max(1, ELEMENTS_AT_ONCE // (1 + min(positions**2, m * n) + positions * (m + n)))
    parts = zip(a.split(samples), g.split(samples), strict=True)
    return torch.cat([_squares(a_part.double(), g_part.double()) for a_part, g_part in parts])


def _squares(a: Tensor, g: Tensor) -> Tensor:
    if a.shape[1] ** 2 < a.shape[2] * g.shape[2]:
        return ((a @ a.mT) * (g @ g.mT)).sum((1, 2)).abs()  # ‖AᵀG‖² = ⟨AAᵀ, GGᵀ⟩
    return (a.mT @ g).square().sum((1, 2))
