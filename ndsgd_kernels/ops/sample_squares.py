"""`sample_squares(grads)`: each sample's squared norm over all the [B, ...] tensors, in float64."""

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.ops.library import define
from ndsgd_kernels.ops.samples import check_grads
from python_fallback.results import empty_squares


def _run(grads: list[Tensor]) -> Tensor:
    check_grads(grads)
    return backends.kernels("sample_squares", grads[0].device).sample_squares(grads)


def _fake(grads: list[Tensor]) -> Tensor:
    check_grads(grads)
    return empty_squares(grads[0])


sample_squares = define("sample_squares(Tensor[] grads) -> Tensor", _run, _fake)
