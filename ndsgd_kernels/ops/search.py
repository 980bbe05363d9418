"""What `knn` and `lid` share: argument checks, metrics, and the folding of batch axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels.common.precision import accumulator, widest
from ndsgd_kernels.common.progress import Progress, reporting_to
from ndsgd_kernels.ops import routing
from ndsgd_kernels.ops.library import check_floats, check_same_device

Metric = Literal["euclidean", "cosine"]

MAX_ROWS = 2**31 - 1024  # kernels keep padded row numbers in 32 bits


def search(
    op: Callable[..., Sequence[Tensor]],
    x: Tensor,
    k: int,
    reference: Tensor | None,
    batched: bool,
    metric: Metric,
    progress: Progress | None,
) -> Sequence[Tensor]:
    """Call a search op with the public arguments."""
    check_arguments(x, k, reference, batched, metric)
    x, reference = in_metric(x, reference, metric)
    if progress is None:
        return op(x, reference, k)
    if not callable(progress):
        raise TypeError(f"progress must be a function of the share done, got {progress!r}")
    with reporting_to(progress):
        return op(x, reference, k)


def is_unobserved(x: Tensor, reference: Tensor | None) -> bool:
    return routing.is_unobserved([x] if reference is None else [x, reference])


def check_arguments(
    x: Tensor, k: int, reference: Tensor | None, batched: bool, metric: Metric
) -> None:
    """The checks that must come before an op, whose schema would hide the cause."""
    check_points("x", x, batched)
    if reference is not None:
        check_points("reference", reference, batched)
        check_same_dtype(x, reference)
    if isinstance(k, bool) or not isinstance(k, (int, np.integer, torch.SymInt)):
        raise TypeError(f"k must be an integer, got {k!r}")
    if not -MAX_ROWS <= k <= MAX_ROWS:
        raise ValueError(f"k is out of range: {k}")
    if metric not in ("euclidean", "cosine"):
        raise ValueError(f"metric must be 'euclidean' or 'cosine', got {metric!r}")


def in_metric(x: Tensor, reference: Tensor | None, metric: Metric) -> tuple[Tensor, Tensor | None]:
    """Points whose Euclidean distances are in the order of the metric's."""
    if metric == "euclidean":
        return x, reference
    return directions(x), None if reference is None else directions(reference)


def directions(x: Tensor) -> Tensor:
    """The rows at unit length, wide enough that small angles survive. A zero row becomes NaN."""
    if not x.shape[-1]:
        raise ValueError("metric='cosine' needs rows with at least one feature")
    x = x.to(widest(x.device))
    largest = x.detach().abs().amax(-1, keepdim=True)
    usable = (largest > 0) & largest.isfinite()
    # After this division the squares are in range, and parallel rows are equal to the last bit.
    x = x.where(usable, 1) / largest.where(usable, 1)
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).where(usable, math.nan)


def check_points(name: str, points: Tensor, batched: bool) -> None:
    check_floats(name, points)
    if points.ndim < 2:
        raise ValueError(f"{name} must have shape [N, D], got {list(points.shape)}")
    if points.ndim > 2 and not batched:
        raise ValueError(
            f"{name} must have shape [N, D], got {list(points.shape)}: use {name}.flatten(1) for "
            "one point per sample, or batched=True for a batch of point sets"
        )


def check_same_dtype(x: Tensor, reference: Tensor) -> None:
    if reference.dtype != x.dtype:
        raise TypeError(f"reference is {reference.dtype}, but x is {x.dtype}")


def check_search(x: Tensor, reference: Tensor | None, k: int, least: int) -> None:
    """The checks that the kernels rely on. `reference` has the batch axes of `x`, or none."""
    check_points("x", x, batched=True)
    if reference is None:
        most, source = x.shape[-2] - 1, "other rows of x"
    else:
        check_points("reference", reference, batched=True)
        check_same_dtype(x, reference)
        check_same_device("reference", reference, "x", x)
        if reference.shape[-1] != x.shape[-1] or reference.shape[:-2] not in ((), x.shape[:-2]):
            raise ValueError(
                "reference must have the features of x, and its batch axes or none: "
                f"reference is {list(reference.shape)} and x is {list(x.shape)}"
            )
        most, source = reference.shape[-2], "rows of reference"
    if k < least:
        raise ValueError(f"k must be at least {least}, got {k}")
    if k > most:
        raise ValueError(f"k must be at most {max(most, 0)}, the number of {source}, got {k}")
    if most > MAX_ROWS or x.shape[-2] > MAX_ROWS:
        raise ValueError(f"x and reference may have at most {MAX_ROWS} rows each")


def check_saved(
    name: str, tensor: Tensor, x: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> None:
    """A backward op takes its forward's results, but anyone can call it through `torch.ops`."""
    check_same_device(name, tensor, "x", x)
    if tensor.shape != shape or tensor.dtype != dtype or tensor.layout != torch.strided:
        raise ValueError(
            f"{name} must be a dense {dtype} tensor of shape {list(shape)}, "
            f"got {tensor.dtype} of shape {list(tensor.shape)}"
        )


def check_neighbours(
    x: Tensor, reference: Tensor | None, distances: Tensor, indices: Tensor
) -> None:
    k = indices.shape[-1] if indices.ndim else 1
    check_search(x, reference, k, least=1)
    check_saved("distances", distances, x, (*x.shape[:-1], k), accumulator(x.dtype))
    check_saved("indices", indices, x, distances.shape, torch.int64)


def empty_neighbours(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape, dtype=accumulator(x.dtype)), x.new_empty(shape, dtype=torch.int64)


def zero_gradients(
    x: Tensor, reference: Tensor | None, to_reference: bool
) -> tuple[Tensor, Tensor]:
    shape = reference.shape if to_reference and reference is not None else (0,)
    return x.new_zeros(x.shape), x.new_zeros(shape)


def _as_sets(tensor: Tensor, x: Tensor, reference: Tensor | None) -> Tensor:
    """Fold the batch axes that `tensor` shares with `x` into one, as the backends expect."""
    if x.ndim == 2:
        return tensor.unsqueeze(0)
    if reference is not None and reference.ndim == 2:  # sets that share a reference are one set
        return tensor.flatten(0, x.ndim - 2).unsqueeze(0)
    return tensor.flatten(0, x.ndim - 3)


def run_forward(kernel: Callable[..., Any], x: Tensor, reference: Tensor | None, k: int) -> Any:
    """Call a backend's search, and give its results the batch axes of `x`."""
    y = None if reference is None else _as_sets(reference, reference, None)
    results = kernel(_as_sets(x, x, reference), y, k)
    *rows, _ = x.shape
    # In place: autograd would not let a caller modify a view that an op returned.
    return tuple(t.resize_(*rows, k) if t.ndim == 3 else t.resize_(rows) for t in results)


def run_backward(
    kernel: Callable[..., Any],
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    saved: Sequence[Tensor],
    to_reference: bool,
) -> tuple[Tensor, Tensor]:
    """Call a backend's backward, and give the gradients the shapes of the inputs."""
    if not x.numel():
        return zero_gradients(x, reference, to_reference)
    grad, queries, *saved = (_as_sets(t, x, reference) for t in (grad, x, *saved))
    y = None if reference is None else _as_sets(reference, reference, None)
    to_x, to_y = kernel(grad, queries, y, *saved, to_reference and y is not None)
    return to_x.view_as(x), to_y.view_as(reference) if to_reference and y is not None else to_y
