"""Each sample's squared norm over all the [B, ...] tensors, in the widest dtype."""

from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.results import empty_squared_norms
from ndsgd_kernels.ops.checks import check_grads
from ndsgd_kernels.ops.library import define_direct


def _run(grads: list[Tensor]) -> Tensor:
    check_grads(grads)
    return backends.kernels("sample_squared_norms", grads[0].device).sample_squared_norms(grads)


def _fake(grads: list[Tensor]) -> Tensor:
    check_grads(grads)
    return empty_squared_norms(grads[0])


sample_squared_norms = define_direct("sample_squared_norms(Tensor[] grads) -> Tensor", _run, _fake)
