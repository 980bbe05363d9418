import torch
from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.common.progress import report


def knn(
    x: Tensor, reference: Tensor | None, k: int, estimates: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Also fills `estimates`, if given, with the Hill estimates."""
    sets, rows, _ = x.shape
    distances = x.new_empty(sets, rows, k, dtype=accumulator(x.dtype))
    indices = x.new_empty(sets, rows, k, dtype=torch.int64)
    native().search(_dense_rows(x), _dense_rows(reference), distances, indices, estimates, report)
    return distances, indices


def knn_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
    estimates: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """If `estimates` is given, `grad` is for them."""
    to_x = x.new_empty(*x.shape)
    to_y = x.new_empty(reference.shape if to_reference and reference is not None else 0)
    native().search_backward(
        grad.contiguous(),
        _dense_rows(x),
        _dense_rows(reference),
        estimates,
        distances.contiguous(),
        indices.contiguous(),
        to_x,
        to_y if to_reference else None,
    )
    return to_x, to_y


def _dense_rows(points: Tensor | None) -> Tensor | None:
    return points if points is None or points.stride(2) == 1 else points.contiguous()
