"""`outer_squares(a, g)`: ‖Σ_t a_bt g_btᵀ‖² in float64, for a [B, T, m] and g [B, T, n]."""

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.ops.library import define
from ndsgd_kernels.ops.samples import check_pair
from python_fallback.results import empty_squares


def check_factors(a: Tensor, g: Tensor) -> None:
    check_pair("a", a, g)
    if a.ndim != 3 or g.ndim != 3 or a.shape[:2] != g.shape[:2]:
        shapes = f"{list(a.shape)} and {list(g.shape)}"
        raise ValueError(f"a and g must be [B, T, m] and [B, T, n], got {shapes}")


def _run(a: Tensor, g: Tensor) -> Tensor:
    check_factors(a, g)
    return backends.kernels("outer_squares", a.device).outer_squares(a, g)


def _fake(a: Tensor, g: Tensor) -> Tensor:
    check_factors(a, g)
    return empty_squares(a)


outer_squares = define("outer_squares(Tensor a, Tensor g) -> Tensor", _run, _fake)
