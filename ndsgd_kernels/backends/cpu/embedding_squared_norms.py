from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.common.results import empty_squared_norms


def embedding_squared_norms(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    squares = empty_squared_norms(g)
    native().embedding_squared_norms(ids, g, padding_idx, squares)
    return squares
