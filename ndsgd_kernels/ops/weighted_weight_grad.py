"""The weighted weight gradient: the [m, n] sum Σ_b w_b Σ_t a_bt g_btᵀ, in the inputs' dtype.

`weighted_weight_grad(a, g, weights)` takes one layer, and `grouped_weight_grads(inputs, grads,
weights)` a list of them, as `grouped_squared_norms` does.
"""

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.ops.checks import check_weights
from ndsgd_kernels.ops.library import define_direct
from ndsgd_kernels.ops.outer_squared_norms import check_factors, check_layers


def _check(a: Tensor, g: Tensor, weights: Tensor) -> None:
    check_factors(a, g)
    check_weights(weights, "a", a)


def _run(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    _check(a, g, weights)
    return backends.kernels("weighted_weight_grad", a.device).weighted_weight_grad(a, g, weights)


def _fake(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    _check(a, g, weights)
    return a.new_empty(a.shape[2], g.shape[2])


def _check_grouped(inputs: list[Tensor], grads: list[Tensor], weights: Tensor) -> None:
    check_layers(inputs, grads)
    check_weights(weights, "inputs", inputs[0])


def _run_grouped(inputs: list[Tensor], grads: list[Tensor], weights: Tensor) -> list[Tensor]:
    _check_grouped(inputs, grads, weights)
    kernels = backends.kernels("weighted_weight_grad", weights.device)
    if hasattr(kernels, "grouped_weight_grads"):
        return kernels.grouped_weight_grads(inputs, grads, weights)
    return [kernels.weighted_weight_grad(a, g, weights) for a, g in zip(inputs, grads, strict=True)]


def _fake_grouped(inputs: list[Tensor], grads: list[Tensor], weights: Tensor) -> list[Tensor]:
    _check_grouped(inputs, grads, weights)
    return [a.new_empty(a.shape[2], g.shape[2]) for a, g in zip(inputs, grads, strict=True)]


weighted_weight_grad = define_direct(
    "weighted_weight_grad(Tensor a, Tensor g, Tensor weights) -> Tensor", _run, _fake
)
grouped_weight_grads = define_direct(
    "grouped_weight_grads(Tensor[] inputs, Tensor[] grads, Tensor weights) -> Tensor[]",
    _run_grouped,
    _fake_grouped,
)
