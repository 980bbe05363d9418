from torch import Tensor

from ndsgd_kernels.backends.portable.knn import knn
from ndsgd_kernels.reference.lid import hill, lid_backward

__all__ = ["lid", "lid_backward"]

NATIVE_METRICS = True


def lid(x: Tensor, reference: Tensor | None, k: int, metric: str) -> tuple[Tensor, Tensor, Tensor]:
    distances, indices = knn(x, reference, k, metric)
    return hill(distances), distances, indices
