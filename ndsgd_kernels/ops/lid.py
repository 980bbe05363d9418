"""The Hill estimate of local intrinsic dimensionality, fused with the neighbour search."""

from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.backends.cpu import lid as cpu_kernels
from ndsgd_kernels.common.arrays import Array, takes_arrays_after
from ndsgd_kernels.common.progress import Progress
from ndsgd_kernels.ops import ragged, routing, search, shortcut
from ndsgd_kernels.ops.knn import find, pull_back
from ndsgd_kernels.ops.library import LIBRARY, define
from ndsgd_kernels.ops.search import Metric
from ndsgd_kernels.reference.lid import hill, hill_backward


def _shortcut(
    x: Any,
    k: Any = 20,
    reference: Any = None,
    batched: Any = False,
    *more: Any,
    metric: Any = "euclidean",
    **options: Any,
) -> Any:
    if more or options or not shortcut.applies(x, reference, k, batched, metric):
        return None
    if k < 2 or metric == "inner_product":
        return None
    if shortcut.needs_graph(x, reference):
        return in_unit_distances(_OnCpu.apply(x, reference, k, metric), metric)
    estimates = in_unit_distances(cpu_kernels.lid_as_arrays(x, reference, k, metric)[0], metric)
    return torch.from_numpy(estimates) if type(x) is Tensor else estimates


@takes_arrays_after(_shortcut)
def lid(
    x: Tensor,
    k: int = 20,
    reference: Array | None = None,
    batched: bool = False,
    *,
    metric: Metric = "euclidean",
    batch: Array | None = None,
    reference_batch: Array | None = None,
    progress: Progress | None = None,
) -> Tensor:
    """Each row's Hill estimate, -k / Σ log(r_i / r_k), over its k >= 2 nearest neighbours: [N].

    Neighbours at distance zero are left out of the sum and the count. A row whose sum is zero, or
    that lacks k finite distances, gets NaN and a zero gradient. Under "cosine" r is the distance
    between the rows at unit length, so the result is the dimension of their directions. The
    arguments are those of `knn`, but for the inner product, which is no distance.
    """
    return search.search(
        estimate, x, k, reference, batched, metric, batch, reference_batch, progress
    )[0]


def estimate(
    x: Tensor, reference: Tensor | None, k: int, metric: str, *batches: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The estimates, and the distances that `knn` gives, by the route that suits the caller."""
    if routing.is_transformed():
        _check(x, reference, k, metric, *batches)
        distances, _ = find(x, reference, k, metric, *batches)
        estimates = hill(distances)
    else:
        op = _run if search.is_unobserved(x, reference) else _lid
        estimates, distances, _ = op(x, reference, k, metric, *batches)
    return in_unit_distances(estimates, metric), distances


def in_unit_distances(estimates: Tensor, metric: str) -> Tensor:
    """1 - cos grows as the square of the distance between unit rows, which halves the estimate."""
    return 2 * estimates if metric == "cosine" else estimates


def _check(
    x: Tensor, reference: Tensor | None, k: int, metric: str = "euclidean", *batches: Tensor | None
) -> None:
    search.check_is_distance(metric)
    search.check_search(x, reference, k, 2, metric, *batches)


def _fake(x: Tensor, reference: Tensor | None, k: int, *options: Any) -> tuple[Tensor, ...]:
    _check(x, reference, k, *options)
    distances, indices = search.empty_neighbours(x, k)
    return distances.new_empty(x.shape[:-1]), distances, indices


def _run(
    x: Tensor,
    reference: Tensor | None,
    k: int,
    metric: str = "euclidean",
    batch: Tensor | None = None,
    reference_batch: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if 0 in x.shape[:-1]:
        return _fake(x, reference, k, metric, batch, reference_batch)
    _check(x, reference, k, metric, batch, reference_batch)
    if batch is None:
        return search.run_forward(search.kernels("lid", x.device).lid, x, reference, k, metric)
    kernels = search.kernels("knn", x.device)
    distances, indices = ragged.knn(kernels, x, reference, k, metric, batch, reference_batch)
    return hill(distances), distances, indices


def _run_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    estimates: Tensor,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
    metric: str = "euclidean",
) -> tuple[Tensor, Tensor]:
    search.check_neighbours(x, reference, distances, indices, metric)
    search.check_saved("grad", grad, x, x.shape[:-1], distances.dtype)
    search.check_saved("estimates", estimates, x, grad.shape, distances.dtype)
    kernel = search.kernels("lid", x.device).lid_backward
    return search.run_backward(
        kernel, grad, x, reference, (estimates, distances, indices), to_reference, metric
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], *output)
    ctx.metric = inputs[3]


def _backward(
    ctx: Any, grad: Tensor | None, by_distance: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    x, reference, estimates, distances, indices = ctx.saved_tensors
    to_reference = reference is not None and ctx.needs_input_grad[1]
    if grad is None:
        grad = torch.zeros_like(estimates)
    if by_distance is None and not torch.is_grad_enabled():
        to_x, to_y = _lid_backward(
            grad, x, reference, estimates, distances, indices, to_reference, ctx.metric
        )
    else:
        total = hill_backward(grad, estimates, distances)
        total = total if by_distance is None else total + by_distance
        to_x, to_y = pull_back(total, x, reference, (distances, indices), to_reference, ctx.metric)
    return to_x, to_y if to_reference else None, *[None] * (len(ctx.needs_input_grad) - 2)


class _OnCpu(torch.autograd.Function):
    """The op `lid` without the dispatcher, which would take longer than a batch's search."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, reference: Tensor | None, k: int, metric: str) -> Tensor:
        ctx.save_for_backward(x, reference)
        ctx.found, ctx.metric = cpu_kernels.lid_as_arrays(x, reference, k, metric), metric
        return torch.from_numpy(ctx.found[0].copy())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, reference), to_reference = ctx.saved_tensors, ctx.needs_input_grad[1]
        if torch.is_grad_enabled() or not routing.is_unobserved([grad]):
            # Only the op gives distances that a second derivative can pass through.
            estimates, *found = _lid(x, reference, ctx.found[1].shape[-1], ctx.metric)
            by_distance = hill_backward(grad, estimates, found[0])
            to_x, to_y = pull_back(by_distance, x, reference, found, to_reference, ctx.metric)
        else:
            arguments: Any = (grad, x, reference, *ctx.found, to_reference, ctx.metric)
            to_x, to_y = cpu_kernels.lid_backward(*arguments)
        return to_x, to_y if to_reference else None, None, None


_lid = define(f"lid({search.ARGUMENTS}) -> (Tensor, Tensor, Tensor)", _run, _fake)
_lid_backward = define(
    "lid_backward(Tensor grad, Tensor x, Tensor? reference, Tensor estimates, Tensor distances,"
    ' Tensor indices, bool to_reference, str metric="euclidean") -> (Tensor, Tensor)',
    _run_backward,
    lambda grad, x, reference, *rest: search.zero_gradients(x, reference, rest[3]),
)
torch.library.register_autograd(_lid, _backward, setup_context=_save, lib=LIBRARY)
