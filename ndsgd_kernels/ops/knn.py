"""Exact k nearest neighbours."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.backends.cpu import knn as cpu_kernels
from ndsgd_kernels.common.arrays import Array, takes_arrays_after
from ndsgd_kernels.common.progress import Progress
from ndsgd_kernels.ops import ragged, routing, search, shortcut
from ndsgd_kernels.ops.library import LIBRARY, define
from ndsgd_kernels.ops.search import Metric
from ndsgd_kernels.reference import knn as formula


def _shortcut(
    x: Any,
    k: Any = None,
    reference: Any = None,
    batched: Any = False,
    *more: Any,
    metric: Any = "euclidean",
    **options: Any,
) -> Any:
    if more or options or not shortcut.applies(x, reference, k, batched, metric):
        return None
    if shortcut.needs_graph(x, reference):
        return None
    return cpu_kernels.knn(x, reference, k, metric)


@takes_arrays_after(_shortcut)
def knn(
    x: Tensor,
    k: int,
    reference: Array | None = None,
    batched: bool = False,
    *,
    metric: Metric = "euclidean",
    batch: Array | None = None,
    reference_batch: Array | None = None,
    include_self: bool = False,
    progress: Progress | None = None,
) -> tuple[Tensor, Tensor]:
    """Distances and indices, [N, k], of each row's nearest neighbours, nearest first.

    Ties go to the lower index. A non-finite row gets (NaN, -1) and is nobody's neighbour; a
    neighbour that is missing is (inf, -1). Distances are float32, or float64 for float64 input and
    for 32-bit and 64-bit integers, and are differentiable in `x` and `reference`.

    Args:
        x: The queries, [N, D]. A tensor gives tensors; anything else that `numpy.asarray` takes
            gives NumPy arrays.
        k: The number of neighbours.
        reference: The rows to search, [M, D]. By default, the other rows of `x`.
        batched: Take `x` as [..., N, D] and search each set on its own. `reference` then has the
            same leading axes, or none to be shared by all the sets.
        metric: "euclidean"; "cosine" for 1 - cos, under which a zero row counts as non-finite; or
            "inner_product", which returns the products, the largest first and -inf if missing.
        batch: Each row's set, as [N] integers in any order, for sets of unequal size. Indices are
            still rows of the whole array.
        reference_batch: The same for `reference`, [M].
        include_self: In a self-search, count each row as its own first neighbour, as UMAP expects.
            Under "inner_product" a row takes the place that its own product earns.
        progress: Called now and then with the share of the search that is done.
    """
    if include_self and reference is not None:
        raise ValueError("include_self is for a self-search, so reference must be None")
    distances, indices = search.search(
        _find_with_self if include_self else find,
        *(x, k, reference, batched, metric, batch, reference_batch, progress),
    )
    return distances, indices


def find(
    x: Tensor, reference: Tensor | None, k: int, metric: str, *batches: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The search, by the route that suits the caller."""
    if not routing.is_transformed():
        op = _run if search.is_unobserved(x, reference) else _knn
        return op(x, reference, k, metric, *batches)
    # torch.func cannot use a registered backward, so the distances get a graph of plain PyTorch.
    y = None if reference is None else reference.detach()
    distances, indices = _knn(x.detach(), y, k, metric, *batches)
    y = x if reference is None else reference
    return formula.with_graph(distances, indices, x, y, metric), indices


def _find_with_self(
    x: Tensor, _: None, k: int, metric: str, batch: Tensor | None, reference_batch: Tensor | None
) -> tuple[Tensor, Tensor]:
    search.check_search(x, None, 0, 0, metric, batch, reference_batch)
    if batch is None and k > x.shape[-2]:
        raise ValueError(f"k must be at most {x.shape[-2]}, the number of rows of x, got {k}")
    if metric == "inner_product":
        return find(x, x, k, metric, batch, batch)
    if k > 1:
        distances, indices = find(x, None, k - 1, metric, batch)
    else:  # a search of any one row tells which rows are usable
        distances, indices = find(x, x.new_ones(1, x.shape[-1]), k, metric)
    broken = distances[..., :1].isnan()
    zeros = distances.new_zeros(broken.shape).masked_fill(broken, math.nan)
    own = torch.arange(x.shape[-2], device=x.device)[:, None].masked_fill(broken, -1)
    return torch.cat([zeros, distances[..., : k - 1]], -1), torch.cat(
        [own, indices[..., : k - 1]], -1
    )


def pull_back(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    found: Sequence[Tensor],
    to_reference: bool,
    metric: str,
) -> tuple[Tensor, Tensor]:
    """Gradients for `x` and `reference`, given `grad` for the distances that were `found`."""
    if torch.is_grad_enabled():  # create_graph: the formula can be differentiated again
        return search.run_backward(
            formula.knn_backward, grad, x, reference, found, to_reference, metric
        )
    return _knn_backward(grad, x, reference, *found, to_reference, metric)


def _fake(x: Tensor, reference: Tensor | None, k: int, *options: Any) -> tuple[Tensor, Tensor]:
    search.check_search(x, reference, k, 1, *options)
    return search.empty_neighbours(x, k)


def _run(
    x: Tensor,
    reference: Tensor | None,
    k: int,
    metric: str = "euclidean",
    batch: Tensor | None = None,
    reference_batch: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    search.check_search(x, reference, k, 1, metric, batch, reference_batch)
    if 0 in x.shape[:-1]:
        return search.empty_neighbours(x, k)
    kernels = search.kernels("knn", x.device)
    if batch is not None:
        return ragged.knn(kernels, x, reference, k, metric, batch, reference_batch)
    return search.run_forward(kernels.knn, x, reference, k, metric)


def _run_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
    metric: str = "euclidean",
) -> tuple[Tensor, Tensor]:
    search.check_neighbours(x, reference, distances, indices, metric)
    search.check_saved("grad", grad, x, distances.shape, distances.dtype)
    kernel = search.kernels("knn", x.device).knn_backward
    return search.run_backward(
        kernel, grad, x, reference, (distances, indices), to_reference, metric
    )


def _vmap(
    info: Any,
    axes: Sequence[int | None],
    x: Tensor,
    reference: Tensor | None,
    k: int,
    *options: Any,
) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    if len(options) > 1 and options[1] is not None:
        raise NotImplementedError("vmap cannot be used together with batch=")
    x = x.expand(info.batch_size, *x.shape) if axes[0] is None else x.movedim(axes[0], 0)
    if reference is not None and (axes[1] is not None or reference.ndim > 2):
        reference = reference[None] if axes[1] is None else reference.movedim(axes[1], 0)
        while reference.ndim < x.ndim:
            reference = reference.unsqueeze(1)
        reference = reference.expand(*x.shape[:-2], -1, -1)
    return _knn(x, reference, k, *options), (0, 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], *output)
    ctx.metric = inputs[3]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, reference, *found = ctx.saved_tensors
    to_reference = reference is not None and ctx.needs_input_grad[1]
    to_x, to_y = pull_back(grad, x, reference, found, to_reference, ctx.metric)
    return to_x, to_y if to_reference else None, *[None] * (len(ctx.needs_input_grad) - 2)


_knn = define(f"knn({search.ARGUMENTS}) -> (Tensor, Tensor)", _run, _fake)
_knn_backward = define(
    "knn_backward(Tensor grad, Tensor x, Tensor? reference, Tensor distances, Tensor indices,"
    ' bool to_reference, str metric="euclidean") -> (Tensor, Tensor)',
    _run_backward,
    lambda grad, x, reference, *rest: search.zero_gradients(x, reference, rest[2]),
)
torch.library.register_autograd(_knn, _backward, setup_context=_save, lib=LIBRARY)
torch.library.register_vmap(_knn, _vmap, lib=LIBRARY)
