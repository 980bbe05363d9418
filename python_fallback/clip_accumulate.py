from torch import Tensor

from ndsgd_kernels.reference.add_noise import add_noise
from ndsgd_kernels.reference.per_sample_norms import per_sample_norms
from ndsgd_kernels.reference.weighted_sum import wide_sum


def clip_accumulate(
    grads: list[Tensor], max_grad_norm: float, std: float, state: Tensor | None
) -> list[Tensor]:
    """Σ_b g_b / max(1, ‖g_b‖/C) + std·z, with z counted through the results in their order."""
    weights = 1 / (per_sample_norms(grads) / max_grad_norm).clamp(min=1)
    results, offset = [], 0
    for grad in grads:
        total = wide_sum(grad, weights)
        if state is not None:
            add_noise([total], [1.0], [std], [offset], state)
        results.append(total.to(grad.dtype))
        offset += total.numel()
    return results
