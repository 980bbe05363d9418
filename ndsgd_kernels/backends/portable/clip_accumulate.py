import itertools

from torch import Tensor

from ndsgd_kernels.backends.portable.add_noise import add_noise
from ndsgd_kernels.backends.portable.per_sample_norms import per_sample_norms
from ndsgd_kernels.backends.portable.weighted_sum import unrounded_sums


def clip_accumulate(
    grads: list[Tensor], max_grad_norm: float, std: float, state: Tensor | None
) -> list[Tensor]:
    sums = unrounded_sums(grads, 1 / (per_sample_norms(grads) / max_grad_norm).clamp(min=1))
    if state is not None:
        offsets = [0, *itertools.accumulate(total.numel() for total in sums[:-1])]
        add_noise(sums, [1.0] * len(sums), [std] * len(sums), offsets, state)
    return [total.to(grad.dtype) for total, grad in zip(sums, grads, strict=True)]
