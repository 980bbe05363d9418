"""The critical sample ratio (Arpit et al. 2017): how near the samples lie to a class boundary."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ndsgd_kernels.noisy_labels.evaluation import evaluating


def critical_sample_ratio(
    model: nn.Module,
    x: Tensor,
    data_range: float | Tensor,
    *,
    steps: int = 100,
    step_size: float = 0.25,
    jitter: float = 0.2,
    radius: float = 0.3,
    generator: torch.Generator | None = None,
) -> float:
    """The share of `x` [B, ...] whose prediction a noisy gradient search flips within an L∞ ball.

    `step_size`, `jitter` and `radius` are in units of `data_range` / 255, where `data_range` is
    the largest input value minus the smallest. The model's gradients are left alone.
    """
    if len(x) == 0 or not x.is_floating_point():
        raise ValueError("x must be a non-empty floating-point batch")
    unit, count = data_range / 255, len(x)
    with evaluating(model):
        predicted, shift = model(x).argmax(1), torch.zeros_like(x)
        for step in range(steps + 1):
            with torch.enable_grad():
                logits = model(x + shift.requires_grad_() * unit)
                loss = F.cross_entropy(logits, predicted, reduction="sum")
            holds = logits.argmax(1) == predicted
            if step == steps or not holds.any():
                break
            (gradient,) = torch.autograd.grad(loss, shift)
            noise = torch.randn(x.shape, generator=generator).to(x)
            shift = (shift + step_size * gradient.sign() + jitter * noise).clamp(-radius, radius)
            x, predicted, shift = x[holds], predicted[holds], shift[holds]
    return 1 - int(holds.sum()) / count
