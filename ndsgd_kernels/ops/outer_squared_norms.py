"""`outer_squared_norms(a, g)`: ‖Σ_t a_bt g_btᵀ‖² in float64, for a [B, T, m] and g [B, T, n]."""

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.results import empty_squared_norms
from ndsgd_kernels.ops.library import define
from ndsgd_kernels.ops.samples import check_pair


def check_factors(a: Tensor, g: Tensor) -> None:
    check_pair("a", a, g)
    if a.ndim != 3 or g.ndim != 3 or a.shape[:2] != g.shape[:2]:
        shapes = f"{list(a.shape)} and {list(g.shape)}"
        raise ValueError(f"a and g must be [B, T, m] and [B, T, n], got {shapes}")


def _run(a: Tensor, g: Tensor) -> Tensor:
    check_factors(a, g)
    return backends.kernels("outer_squared_norms", a.device).outer_squared_norms(a, g)


def _fake(a: Tensor, g: Tensor) -> Tensor:
    check_factors(a, g)
    return empty_squared_norms(a)


outer_squared_norms = define("outer_squared_norms(Tensor a, Tensor g) -> Tensor", _run, _fake)
