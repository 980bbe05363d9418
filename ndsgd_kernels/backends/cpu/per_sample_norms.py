from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from python_fallback.results import empty_squares


def per_sample_norms(grads: list[Tensor]) -> Tensor:
    norms = empty_squares(grads[0])
    native().per_sample_norms(grads, norms)
    return norms
