"""`weighted_sum(grads, weights)`: Σ_b w_b·g_b of each [B, ...] tensor, contiguous, in its dtype."""

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.results import empty_sums
from ndsgd_kernels.ops.checks import check_grads, check_weights
from ndsgd_kernels.ops.library import define_direct


def _check(grads: list[Tensor], weights: Tensor) -> None:
    check_grads(grads)
    check_weights(weights, "grads", grads[0])


def _run(grads: list[Tensor], weights: Tensor) -> list[Tensor]:
    _check(grads, weights)
    return backends.kernels("weighted_sum", weights.device).weighted_sum(grads, weights)


def _fake(grads: list[Tensor], weights: Tensor) -> list[Tensor]:
    _check(grads, weights)
    return empty_sums(grads)


weighted_sum = define_direct(
    "weighted_sum(Tensor[] grads, Tensor weights) -> Tensor[]", _run, _fake
)
