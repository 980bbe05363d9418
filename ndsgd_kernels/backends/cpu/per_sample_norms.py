from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.results import empty_squared_norms


def per_sample_norms(grads: list[Tensor]) -> Tensor:
    norms = empty_squared_norms(grads[0])
    native().per_sample_norms(grads, norms)
    return norms
