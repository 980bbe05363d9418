import torch
from torch import Tensor

from ndsgd_kernels.backends.triton.search import MAX_K, search
from ndsgd_kernels.backends.triton.search_backward import search_backward
from ndsgd_kernels.reference import knn as formula


def knn(x: Tensor, reference: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    if k > MAX_K:
        return formula.knn(x, reference, k)
    distances, indices, _ = search(x, reference, k, estimate=False)
    return distances, indices


def knn_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
) -> tuple[Tensor, Tensor]:
    if torch.are_deterministic_algorithms_enabled():  # the kernel adds with atomics
        return formula.knn_backward(grad, x, reference, distances, indices, to_reference)
    return search_backward(grad, x, reference, None, distances, indices, to_reference)
