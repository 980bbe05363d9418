"""Views a list of [B, ...] tensors as matrices with a row for each sample, sorted into launches."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from ndsgd_kernels.backends.layout import ROW_MAJOR, transposition


class Matrix(NamedTuple):
    place: int  # in the list
    tensor: Tensor
    width: int
    stride: int
    swap: tuple[int, int]  # the `transposition` of a row


def matrices(grads: list[Tensor]) -> dict[tuple[torch.dtype, int], list[Matrix]]:
    """The tensors that have columns, by dtype and by the elements that one load may take."""
    groups = defaultdict(list)
    for place, grad in enumerate(grads):
        if not (width := math.prod(grad.shape[1:])):
            continue
        if grad.is_contiguous():
            matrix = Matrix(place, grad, width, width, ROW_MAJOR)
        elif swap := transposition(grad.shape[1:], grad.stride()[1:]):
            matrix = Matrix(place, grad, width, grad.stride(0), swap)
        else:
            matrix = Matrix(place, grad.contiguous(), width, width, ROW_MAJOR)
        vector = 16 // grad.itemsize
        aligned = not (matrix.tensor.data_ptr() % 16 or width % vector or matrix.stride % vector)
        groups[grad.dtype, vector if aligned else 1].append(matrix)
    return groups
