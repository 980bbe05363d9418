"""Exact k nearest neighbours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.common.progress import Progress
from ndsgd_kernels.ops import routing, search
from ndsgd_kernels.ops.library import LIBRARY, define
from ndsgd_kernels.ops.search import Metric
from ndsgd_kernels.reference import knn as formula


def knn(
    x: Tensor,
    k: int,
    reference: Tensor | None = None,
    batched: bool = False,
    *,
    metric: Metric = "euclidean",
    progress: Progress | None = None,
) -> tuple[Tensor, Tensor]:
    """Distances and indices, [N, k], of each row's nearest neighbours, nearest first.

    Ties go to the lower index. A non-finite row gets (NaN, -1) and is nobody's neighbour; a
    neighbour that is missing for that reason is (inf, -1). Distances are float32 (float64 for
    float64 input) and differentiable in `x` and `reference`.

    Args:
        x: The queries, [N, D].
        k: The number of neighbours.
        reference: The rows to search, [M, D]. By default, the other rows of `x`.
        batched: Take `x` as [..., N, D] and search each set on its own. `reference` then has the
            same leading axes, or none to be shared by all the sets.
        metric: "euclidean", or "cosine" for 1 - cos. A zero row has no direction, so under
            "cosine" it counts as non-finite.
        progress: Called now and then with the share of the search that is done.
    """
    distances, indices = search.search(find, x, k, reference, batched, metric, progress)
    return cosine_distances(distances, x.dtype) if metric == "cosine" else distances, indices


def find(x: Tensor, reference: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """The Euclidean search, by the route that suits the caller."""
    if not routing.is_transformed():
        return (_run if search.is_unobserved(x, reference) else _knn)(x, reference, k)
    # torch.func cannot use a registered backward, so the distances get a graph of plain PyTorch.
    distances, indices = _knn(x.detach(), None if reference is None else reference.detach(), k)
    return formula.with_graph(distances, indices, x, x if reference is None else reference), indices


def cosine_distances(chords: Tensor, input_dtype: torch.dtype) -> Tensor:
    """1 - cos, from the distances between unit vectors."""
    return (chords.square() / 2).to(accumulator(input_dtype))


def pull_back(
    grad: Tensor, x: Tensor, reference: Tensor | None, found: Sequence[Tensor], to_reference: bool
) -> tuple[Tensor, Tensor]:
    """Gradients for `x` and `reference`, given `grad` for the distances that were `found`."""
    if torch.is_grad_enabled():  # create_graph: the formula can be differentiated again
        return search.run_backward(formula.knn_backward, grad, x, reference, found, to_reference)
    return _knn_backward(grad, x, reference, *found, to_reference)


def _fake(x: Tensor, reference: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    search.check_search(x, reference, k, least=1)
    return search.empty_neighbours(x, k)


def _run(x: Tensor, reference: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    search.check_search(x, reference, k, least=1)
    if 0 in x.shape[:-1]:
        return search.empty_neighbours(x, k)
    return search.run_forward(backends.kernels("knn", x.device).knn, x, reference, k)


def _run_backward(
    grad: Tensor,
    x: Tensor,
    reference: Tensor | None,
    distances: Tensor,
    indices: Tensor,
    to_reference: bool,
) -> tuple[Tensor, Tensor]:
    search.check_neighbours(x, reference, distances, indices)
    search.check_saved("grad", grad, x, distances.shape, distances.dtype)
    kernel = backends.kernels("knn", x.device).knn_backward
    return search.run_backward(kernel, grad, x, reference, (distances, indices), to_reference)


def _vmap(
    info: Any, axes: Sequence[int | None], x: Tensor, reference: Tensor | None, k: int
) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    x = x.expand(info.batch_size, *x.shape) if axes[0] is None else x.movedim(axes[0], 0)
    if reference is not None and (axes[1] is not None or reference.ndim > 2):
        reference = reference[None] if axes[1] is None else reference.movedim(axes[1], 0)
        while reference.ndim < x.ndim:
            reference = reference.unsqueeze(1)
        reference = reference.expand(*x.shape[:-2], -1, -1)
    return _knn(x, reference, k), (0, 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, reference, *found = ctx.saved_tensors
    to_reference = reference is not None and ctx.needs_input_grad[1]
    to_x, to_y = pull_back(grad, x, reference, found, to_reference)
    return to_x, to_y if to_reference else None, None


_knn = define("knn(Tensor x, Tensor? reference, SymInt k) -> (Tensor, Tensor)", _run, _fake)
_knn_backward = define(
    "knn_backward(Tensor grad, Tensor x, Tensor? reference, Tensor distances, Tensor indices,"
    " bool to_reference) -> (Tensor, Tensor)",
    _run_backward,
    lambda grad, x, reference, *rest: search.zero_gradients(x, reference, rest[-1]),
)
torch.library.register_autograd(_knn, _backward, setup_context=_save, lib=LIBRARY)
torch.library.register_vmap(_knn, _vmap, lib=LIBRARY)
