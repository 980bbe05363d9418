"""The weighted weight gradient: the [m, n] sum Σ_b w_b Σ_t a_bt g_btᵀ, in the inputs' dtype."""

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.ops.library import define
from ndsgd_kernels.ops.outer_squared_norms import check_factors
from ndsgd_kernels.ops.samples import check_weights


def _check(a: Tensor, g: Tensor, weights: Tensor) -> None:
    check_factors(a, g)
    check_weights(weights, "a", a)


def _run(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    _check(a, g, weights)
    return backends.kernels("weighted_weight_grad", a.device).weighted_weight_grad(a, g, weights)


def _fake(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    _check(a, g, weights)
    return a.new_empty(a.shape[2], g.shape[2])


weighted_weight_grad = define(
    "weighted_weight_grad(Tensor a, Tensor g, Tensor weights) -> Tensor", _run, _fake
)
