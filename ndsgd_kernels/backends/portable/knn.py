"""A large search goes to the C++ kernels on the host, which makes it wait for the device.

torch has no exact search. The formula measures every pair in float64 and sorts them all, whereas
the C++ rules out most pairs with integer products. So the formula takes only what is small.
"""

import torch
from torch import Tensor

from ndsgd_kernels.backends import cpu
from ndsgd_kernels.backends.cpu import knn as host
from ndsgd_kernels.common.precision import widest
from ndsgd_kernels.reference import knn as formula
from ndsgd_kernels.reference.knn import knn_backward

__all__ = ["knn", "knn_backward"]

NATIVE_METRICS = True
MOST_DIFFERENCES = 1 << 28  # that the formula takes: a batch of 256 rows of 4,096 features


def knn(x: Tensor, reference: Tensor | None, k: int, metric: str) -> tuple[Tensor, Tensor]:
    if not _suits_the_host(x, x if reference is None else reference):
        return formula.knn(x, reference, k, metric)
    distances, indices = host.knn(
        x.cpu(), None if reference is None else reference.cpu(), k, metric
    )
    return distances.to(x.device), indices.to(x.device)


def _suits_the_host(x: Tensor, y: Tensor) -> bool:
    if not cpu.targets() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    # Without float64 the formula would round near ties differently.
    return x.numel() * y.shape[1] > MOST_DIFFERENCES or widest(x.device) != torch.float64
