"""The Hill estimate of local intrinsic dimensionality, fused with the neighbour search."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.common.progress import Progress
from ndsgd_kernels.ops import routing, search
from ndsgd_kernels.ops.knn import find, pull_back
from ndsgd_kernels.ops.library import LIBRARY, define
from ndsgd_kernels.ops.search import Metric
from ndsgd_kernels.reference.lid import hill, hill_backward


def lid(
    x: Tensor,
    k: int = 20,
    reference: Tensor | None = None,
    batched: bool = False,
    *,
    metric: Metric = "euclidean",
    progress: Progress | None = None,
) -> Tensor:
    """Each row's Hill estimate, -k / Σ log(r_i / r_k), over its k >= 2 nearest neighbours: [N].

    Neighbours at distance zero are left out of the sum and the count. A row whose sum is zero, or
    that lacks k finite distances, gets NaN and a zero gradient. Under "cosine" r is the distance
    between the rows at unit length, so the result is the dimension of their directions. The
    arguments are those of `knn`.
    """
    estimates = lid_and_distances(x, k, reference, batched, metric, progress)[0]
    return estimates.to(accumulator(x.dtype)) if metric == "cosine" else estimates


def lid_and_distances(
    x: Tensor,
    k: int,
    reference: Tensor | None,
    batched: bool,
    metric: Metric,
    progress: Progress | None,
) -> Sequence[Tensor]:
    """The estimates and the distances behind them, both in the precision of the search."""
    return search.search(_estimate, x, k, reference, batched, metric, progress)


def _estimate(x: Tensor, reference: Tensor | None, k: int) -> Sequence[Tensor]:
    if not routing.is_transformed():
        return (_run if search.is_unobserved(x, reference) else _lid)(x, reference, k)[:2]
    search.check_search(x, reference, k, least=2)
    distances, _ = find(x, reference, k)
    return hill(distances), distances


def _fake(x: Tensor, reference: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    search.check_search(x, reference, k, least=2)
    distances, indices = search.empty_neighbours(x, k)
    return distances.new_empty(x.shape[:-1]), distances, indices


def _run(x: Tensor, reference: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    search.check_search(x, reference, k, least=2)
    if 0 in x.shape[:-1]:
        return _fake(x, reference, k)
    return search.run_forward(backends.kernels("lid", x.device).lid, x, reference, k)


def _run_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    estimates: Tensor,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
) -> tuple[Tensor, Tensor]:
    search.check_neighbours(x, reference, distances, indices)
    search.check_saved("grad", grad, x, x.shape[:-1], distances.dtype)
    search.check_saved("estimates", estimates, x, grad.shape, distances.dtype)
    kernel = backends.kernels("lid", x.device).lid_backward
    return search.run_backward(
        kernel, grad, x, reference, (estimates, distances, indices), to_reference
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], *output)


def _backward(
    ctx: Any, grad: Tensor | None, by_distance: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    x, reference, estimates, distances, indices = ctx.saved_tensors
    to_reference = reference is not None and ctx.needs_input_grad[1]
    if grad is None:
        grad = torch.zeros_like(estimates)
    if by_distance is None and not torch.is_grad_enabled():
        to_x, to_y = _lid_backward(grad, x, reference, estimates, distances, indices, to_reference)
    else:
        total = hill_backward(grad, estimates, distances)
        total = total if by_distance is None else total + by_distance
        to_x, to_y = pull_back(total, x, reference, (distances, indices), to_reference)
    return to_x, to_y if to_reference else None, None


_lid = define("lid(Tensor x, Tensor? reference, SymInt k) -> (Tensor, Tensor, Tensor)", _run, _fake)
_lid_backward = define(
    "lid_backward(Tensor grad, Tensor x, Tensor? reference, Tensor estimates, Tensor distances,"
    " Tensor indices, bool to_reference) -> (Tensor, Tensor)",
    _run_backward,
    lambda grad, x, reference, *rest: search.zero_gradients(x, reference, rest[-1]),
)
torch.library.register_autograd(_lid, _backward, setup_context=_save, lib=LIBRARY)
