import torch
from torch import Tensor

from python_fallback.sample_squares import rows, sample_squares


def per_sample_norms(grads: list[Tensor]) -> Tensor:
    """The norms in float64, right even where their squares are out of float64's range."""
    peak = torch.zeros(grads[0].shape[0], dtype=torch.float64, device=grads[0].device)
    for grad in grads:
        if grad.dtype == torch.float64 and grad.numel():
            peak = peak.maximum(rows(grad).abs().amax(1))
    unit = torch.ones_like(peak).masked_fill(peak > 2.0**400, 2.0**600)
    if all(grad.dtype == torch.float64 for grad in grads):
        unit = unit.masked_fill(peak < 2.0**-400, 2.0**-600)
    first, *others = (sample_squares([rows(grad) / unit[:, None]]) for grad in grads)
    return sum(others, first).sqrt() * unit
