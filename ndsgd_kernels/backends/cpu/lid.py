from torch import Tensor

from ndsgd_kernels.backends.cpu.knn import knn, knn_backward
from ndsgd_kernels.common.precision import accumulator


def lid(x: Tensor, reference: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    sets, rows, _ = x.shape
    estimates = x.new_empty(sets, rows, dtype=accumulator(x.dtype))
    return estimates, *knn(x, reference, k, estimates)


def lid_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    estimates: Tensor,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
) -> tuple[Tensor, Tensor]:
    estimates = estimates.contiguous()
    return knn_backward(grad, x, reference, distances, indices, to_reference, estimates)
