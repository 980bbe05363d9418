import torch
from torch import Tensor

from ndsgd_kernels.backends.triton.search import MAX_K, search
from ndsgd_kernels.backends.triton.search_backward import search_backward
from ndsgd_kernels.reference import lid as formula


def lid(x: Tensor, reference: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    if k > MAX_K:
        return formula.lid(x, reference, k)
    distances, indices, estimates = search(x, reference, k, estimate=True)
    assert estimates is not None
    return estimates, distances, indices


def lid_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    estimates: Tensor,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
) -> tuple[Tensor, Tensor]:
    if torch.are_deterministic_algorithms_enabled():  # the kernel adds with atomics
        return formula.lid_backward(grad, x, reference, estimates, distances, indices, to_reference)
    return search_backward(grad, x, reference, estimates, distances, indices, to_reference)
