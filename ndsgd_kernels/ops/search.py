"""What `knn` and `lid` share: argument checks, routes, and the folding of batch axes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.arrays import Array, as_floats, as_tensor
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.common.progress import Progress, reporting_to
from ndsgd_kernels.ops import routing
from ndsgd_kernels.ops.adapters import EveryMetric
from ndsgd_kernels.ops.library import check_floats, check_same_device

Metric = Literal["euclidean", "cosine", "inner_product"]
METRICS = get_args(Metric)

MAX_ROWS = 2**31 - 1024  # kernels keep padded row numbers in 32 bits

# The arguments that the ops `knn` and `lid` take. `reference` may have a narrower dtype than `x`.
ARGUMENTS = (
    'Tensor x, Tensor? reference, SymInt k, str metric="euclidean", Tensor? batch=None, '
    "Tensor? reference_batch=None"
)


def search(
    op: Callable[..., Sequence[Tensor]],
    x: Tensor,
    k: int,
    reference: Array | None,
    batched: bool,
    metric: Metric,
    batch: Array | None,
    reference_batch: Array | None,
    progress: Progress | None,
) -> Sequence[Tensor]:
    """Call a search op with the public arguments."""
    y = None if reference is None else as_floats("reference", reference)
    check_arguments(x, k, y, batched, metric)
    if y is not None and y.dtype != x.dtype:
        x = x.to(torch.promote_types(x.dtype, y.dtype))
    if batch is not None:
        batch = as_tensor("batch", batch).to(x.device)
    if reference_batch is not None:
        reference_batch = as_tensor("reference_batch", reference_batch).to(x.device)
    if progress is None:
        return op(x, y, k, metric, batch, reference_batch)
    with reporting_to(progress):
        return op(x, y, k, metric, batch, reference_batch)


def kernels(op: str, device: torch.device) -> Any:
    """The kernels of `op` for `device`, each of which takes a metric."""
    module = backends.kernels(op, device)
    return module if hasattr(module, "NATIVE_METRICS") else EveryMetric(module, device)


def is_unobserved(x: Tensor, reference: Tensor | None) -> bool:
    return routing.is_unobserved([x] if reference is None else [x, reference])


def check_arguments(
    x: Tensor, k: int, reference: Tensor | None, batched: bool, metric: Metric
) -> None:
    """The checks that must come before an op, whose schema would hide the cause."""
    if not isinstance(batched, (int, np.bool_)):
        raise TypeError(
            f"batched must be True or False, got {type(batched).__name__}: "
            "pass each row's set as batch=..."
        )
    check_points("x", x, batched)
    if reference is not None:
        check_points("reference", reference, batched)
    check_integer(k)
    check_metric(metric, x)


def check_integer(k: int) -> None:
    if isinstance(k, bool) or not isinstance(k, (int, np.integer, torch.SymInt)):
        raise TypeError(f"k must be an integer, got {k!r}")
    if not -MAX_ROWS <= k <= MAX_ROWS:
        raise ValueError(f"k is out of range: {k}")


def check_metric(metric: str, x: Tensor) -> None:
    if metric not in METRICS:
        raise ValueError(f"metric must be one of {METRICS}, got {metric!r}")
    if metric == "cosine" and not x.shape[-1]:
        raise ValueError("metric='cosine' needs rows with at least one feature")


def check_is_distance(metric: str) -> None:
    if metric == "inner_product":
        raise ValueError("a dimension needs distances: metric must be 'euclidean' or 'cosine'")


def check_points(name: str, points: Tensor, batched: bool) -> None:
    check_floats(name, points)
    if points.ndim < 2:
        raise ValueError(f"{name} must have shape [N, D], got {list(points.shape)}")
    if points.ndim > 2 and not batched:
        raise ValueError(
            f"{name} must have shape [N, D], got {list(points.shape)}: use {name}.flatten(1) for "
            "one point per sample, or batched=True for a batch of point sets"
        )


def check_search(
    x: Tensor,
    reference: Tensor | None,
    k: int,
    least: int,
    metric: str = "euclidean",
    batch: Tensor | None = None,
    reference_batch: Tensor | None = None,
) -> None:
    """The checks that the kernels rely on. `reference` has the batch axes of `x`, or none."""
    check_points("x", x, batched=True)
    check_metric(metric, x)
    if reference is None:
        most, source = x.shape[-2] - 1, "other rows of x"
    else:
        check_points("reference", reference, batched=True)
        if reference.dtype != x.dtype and torch.promote_types(reference.dtype, x.dtype) != x.dtype:
            raise TypeError(f"reference is {reference.dtype}, but x is {x.dtype}")
        check_same_device("reference", reference, "x", x)
        if reference.shape[-1] != x.shape[-1] or reference.shape[:-2] not in ((), x.shape[:-2]):
            raise ValueError(
                "reference must have the features of x, and its batch axes or none: "
                f"reference is {list(reference.shape)} and x is {list(x.shape)}"
            )
        most, source = reference.shape[-2], "rows of reference"
    if k < least:
        raise ValueError(f"k must be at least {least}, got {k}")
    if batch is not None or reference_batch is not None:
        _check_batches(x, reference, batch, reference_batch)  # any set may be short of k rows
    elif k > most:
        raise ValueError(f"k must be at most {max(most, 0)}, the number of {source}, got {k}")
    if most > MAX_ROWS or x.shape[-2] > MAX_ROWS:
        raise ValueError(f"x and reference may have at most {MAX_ROWS} rows each")


def _check_batches(
    x: Tensor, reference: Tensor | None, batch: Tensor | None, reference_batch: Tensor | None
) -> None:
    if batch is None or (reference is None) != (reference_batch is None):
        raise ValueError(
            "pass batch alone for a self-search, and reference_batch too with a reference"
        )
    for name, ids, points in ("batch", batch, x), ("reference_batch", reference_batch, reference):
        if ids is None or points is None:
            continue
        check_same_device(name, ids, "x", x)
        if ids.is_floating_point() or ids.is_complex():
            raise TypeError(f"{name} must hold integers, got {ids.dtype}")
        if points.ndim != 2 or ids.shape != points.shape[:1]:
            raise ValueError(
                f"{name} must have one entry for each row of an [N, D] array: "
                f"it is {list(ids.shape)} for {list(points.shape)}"
            )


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
    x: Tensor, reference: Tensor | None, distances: Tensor, indices: Tensor, metric: str
) -> None:
    k = indices.shape[-1] if indices.ndim else 1
    check_search(x, reference, 0, 0, metric)  # in a ragged batch, k may exceed the rows
    check_saved("distances", distances, x, (*x.shape[:-1], k), accumulator(x.dtype))
    check_saved("indices", indices, x, distances.shape, torch.int64)


def empty_neighbours(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape, dtype=accumulator(x.dtype)), x.new_empty(shape, dtype=torch.int64)


def zero_gradients(
    x: Tensor, reference: Tensor | None, to_reference: bool
) -> tuple[Tensor, Tensor]:
    if to_reference and reference is not None:
        return x.new_zeros(x.shape), reference.new_zeros(reference.shape)
    return x.new_zeros(x.shape), x.new_zeros(0)


def _as_sets(tensor: Tensor, x: Tensor, reference: Tensor | None) -> Tensor:
    """Fold the batch axes that `tensor` shares with `x` into one, as the backends expect."""
    if x.ndim == 2:
        return tensor.unsqueeze(0)
    if reference is not None and reference.ndim == 2:  # sets that share a reference are one set
        return tensor.flatten(0, x.ndim - 2).unsqueeze(0)
    return tensor.flatten(0, x.ndim - 3)


def run_forward(
    kernel: Callable[..., Any], x: Tensor, reference: Tensor | None, k: int, metric: str
) -> Any:
    """Call a backend's search, and give its results the batch axes of `x`."""
    y = None if reference is None else _as_sets(reference, reference, None)
    results = kernel(_as_sets(x, x, reference), y, k, metric)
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
    metric: str,
) -> tuple[Tensor, Tensor]:
    """Call a backend's backward, and give the gradients the shapes of the inputs."""
    if not x.numel() or (reference is not None and not reference.numel()):
        return zero_gradients(x, reference, to_reference)
    grad, queries, *saved = (_as_sets(t, x, reference) for t in (grad, x, *saved))
    y = None if reference is None else _as_sets(reference, reference, None).to(x.dtype)
    to_x, to_y = kernel(grad, queries, y, *saved, to_reference and y is not None, metric)
    if to_reference and reference is not None:
        to_y = to_y.view_as(reference).to(reference.dtype)
    return to_x.view_as(x), to_y
