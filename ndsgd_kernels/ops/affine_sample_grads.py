"""`affine_sample_grads(x, g, mean, rstd)`: a normalisation layer's per-sample gradients.

For x and g [B, T, C] it returns Σ_t g·(x − mean)·rstd and Σ_t g, both [B, C]. The statistics have
three axes that broadcast to x's; None stands for 0 and for 1.
"""

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.common.results import empty_affine_grads
from ndsgd_kernels.ops.checks import check_pair
from ndsgd_kernels.ops.library import check_same_device, define_direct


def _check(x: Tensor, g: Tensor, mean: Tensor | None, rstd: Tensor | None) -> None:
    check_pair("x", x, g)
    if x.ndim != 3 or g.shape != x.shape:
        raise ValueError(f"x and g must both be [B, T, C], got {list(x.shape)} and {list(g.shape)}")
    b, t, c = x.shape
    for name, statistic in (("mean", mean), ("rstd", rstd)):
        if statistic is None:
            continue
        check_same_device(name, statistic, "x", x)
        if statistic.dtype != accumulator(x.dtype):
            raise TypeError(f"{name} must be {accumulator(x.dtype)}, got {statistic.dtype}")
        own = statistic.shape
        if not (len(own) == 3 and own[0] in (1, b) and own[1] in (1, t) and own[2] in (1, c)):
            shapes = f"{list(x.shape)}, got {list(statistic.shape)}"
            raise ValueError(f"{name} must have three axes that broadcast to {shapes}")


def _run(x: Tensor, g: Tensor, mean: Tensor | None, rstd: Tensor | None) -> tuple[Tensor, Tensor]:
    _check(x, g, mean, rstd)
    return backends.kernels("affine_sample_grads", x.device).affine_sample_grads(x, g, mean, rstd)


def _fake(x: Tensor, g: Tensor, mean: Tensor | None, rstd: Tensor | None) -> tuple[Tensor, Tensor]:
    _check(x, g, mean, rstd)
    return empty_affine_grads(x)


affine_sample_grads = define_direct(
    "affine_sample_grads(Tensor x, Tensor g, Tensor? mean, Tensor? rstd) -> (Tensor, Tensor)",
    _run,
    _fake,
)
