"""Each function also takes one set of points without the axis of sets, and a search takes the
NumPy arrays that `ops/shortcut.py` lets through."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.backends.cpu.basis import may_repay_a_basis, strong_directions
from ndsgd_kernels.common.arrays import as_tensor
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.common.progress import report

NATIVE_METRICS = True


def knn(
    x: Tensor, reference: Tensor | None, k: int, metric: str, estimates: Any = None
) -> tuple[Tensor, Tensor]:
    """Also fills `estimates`, if given, with the Hill estimates. If that or `x` is an array, so are
    the results."""
    as_arrays = type(x) is np.ndarray or type(estimates) is np.ndarray
    x, reference, found = _dense_rows(x), _dense_rows(reference), _empty_results(x, k, as_arrays)
    y = x if reference is None else reference
    basis = None
    if may_repay_a_basis(x, y):
        rows = as_tensor("reference", y).flatten(0, -2)
        basis = strong_directions(rows, metric, k, x.shape[-2], is_self=reference is None)
    native().search(x, reference, metric, basis, *found, estimates, report)
    return found


def knn_ragged(
    x: Tensor, reference: Tensor | None, k: int, metric: str, ranges: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row of `ranges`, [S, 4], is where a set's queries begin and end, and its points."""
    found = _empty_results(x, k)
    native().search_ragged(_dense_rows(x), _dense_rows(reference), metric, ranges, *found, report)
    return found


class Packed:
    """A contiguous reference, [M, D], in the forms that make repeated searches fast."""

    def __init__(self, reference: Tensor, metric: str) -> None:
        self._reference = reference  # the extension only borrows it
        self._index = native().Index(reference, metric, strong_directions(reference, metric))

    def search(self, x: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        found = _empty_results(x, k, type(x) is np.ndarray)
        exclude = None if exclude is None else exclude.contiguous()
        self._index.search(_dense_rows(x), exclude, *found, report)
        return found


def knn_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
    metric: str,
    estimates: Any = None,
) -> tuple[Tensor, Tensor]:
    """If `estimates` is given, `grad` is for them."""
    to_x = x.new_empty(*x.shape)
    to_y = x.new_empty(reference.shape if to_reference and reference is not None else 0)
    native().search_backward(
        grad.contiguous(),
        _dense_rows(x),
        _dense_rows(reference),
        metric,
        _contiguous(estimates),
        _contiguous(distances),
        _contiguous(indices),
        to_x,
        to_y if to_reference else None,
    )
    return to_x, to_y


def _empty_results(x: Any, k: int, as_arrays: bool = False) -> tuple[Any, Any]:
    *rows, _ = x.shape
    if as_arrays:
        return np.empty((*rows, k), "d" if x.itemsize == 8 else "f"), np.empty((*rows, k), np.int64)
    distances = x.new_empty(*rows, k, dtype=accumulator(x.dtype))
    return distances, x.new_empty(*rows, k, dtype=torch.int64)


def _contiguous(saved: Any) -> Any:
    return saved.contiguous() if isinstance(saved, Tensor) else saved


def _dense_rows(points: Any) -> Any:
    is_dense = points is None or type(points) is np.ndarray or points.stride(-1) == 1
    return points if is_dense else points.contiguous()
