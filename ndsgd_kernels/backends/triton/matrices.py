"""Views a list of [B, ...] tensors as matrices with a row for each sample, sorted into launches."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from ndsgd_kernels.backends.layout import ROW_MAJOR, transposition

# A tensor's place in the list, its address, width and row stride, the `transposition` of a row, and
# the tensor or its copy. A NamedTuple would double the time that a long list takes.
Matrix = tuple[int, int, int, int, tuple[int, int], Tensor]


def matrices(grads: list[Tensor]) -> dict[tuple[torch.dtype, int], list[Matrix]]:
    """The tensors that have columns, by dtype and by the elements that one load may take."""
    groups = defaultdict(list)
    for place, grad in enumerate(grads):
        if not (width := math.prod(grad.shape[1:])):
            continue
        stride, swap = width, ROW_MAJOR
        if not grad.is_contiguous():
            if in_place := transposition(grad.shape[1:], grad.stride()[1:]):
                stride, swap = grad.stride(0), in_place
            else:
                grad = grad.contiguous()
        address, dtype = grad.data_ptr(), grad.dtype
        vector = 1 if (address | (width | stride) * dtype.itemsize) % 16 else 16 // dtype.itemsize
        groups[dtype, vector].append((place, address, width, stride, swap, grad))
    return groups
