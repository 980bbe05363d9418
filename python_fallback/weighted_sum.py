from torch import Tensor

from python_fallback.sample_squares import rows


def weighted_sum(grads: list[Tensor], weights: Tensor) -> list[Tensor]:
    # Not a matrix product: BLAS may skip a zero weight, and with it a NaN or an infinity.
    sums = ((weights[:, None] * rows(grad)).sum(0) for grad in grads)
    return [
        total.view(grad.shape[1:]).to(grad.dtype) for total, grad in zip(sums, grads, strict=True)
    ]
