"""Numbers that stay on an accelerator, since reading one makes the host wait for the whole queue.

On the CPU a read is free, so there they are plain Python numbers.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch.step_internals import largest_magnitudes

Scalar = float | Tensor  # the tensor has no axes


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def settled(value: Tensor) -> Scalar:
    return value.item() if is_on_host(value) else value


def is_known(value: Scalar | None, number: Scalar) -> bool:
    """Whether the two are equal, as far as the host can tell without a read."""
    if isinstance(value, Tensor) or isinstance(number, Tensor):
        return value is number
    return value == number


def or_one(value: Scalar) -> Scalar:
    return value.where(value != 0, 1) if isinstance(value, Tensor) else value or 1


def any_nonzero(tensors: Sequence[Tensor]) -> Tensor | bool:
    """Whether any element is not zero. On the host, one small tensor usually settles it."""
    dense = [each.coalesce().values() if each.is_sparse else each for each in tensors]
    filled = sorted(filter(Tensor.numel, dense), key=Tensor.numel)
    if not filled or (is_on_host(filled[0]) and filled[0].any()):
        return bool(filled)
    peaks = largest_magnitudes(filled)
    found = torch.stack([peak.to(peaks[0].device) for peak in peaks]).any()
    return bool(found) if is_on_host(found) else found
