from torch import Tensor

from ndsgd_kernels.backends.triton.per_sample_norms import clipping_weights
from ndsgd_kernels.backends.triton.weighted_sum import weighted_sum


def clip_accumulate(
    grads: list[Tensor], max_grad_norm: float, std: float, state: Tensor | None
) -> list[Tensor]:
    return weighted_sum(grads, clipping_weights(grads, max_grad_norm), std, state)
