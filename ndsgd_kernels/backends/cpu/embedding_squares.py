from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from python_fallback.results import empty_squares


def embedding_squares(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    squares = empty_squares(g)
    native().embedding_squares(ids, g, padding_idx, squares)
    return squares
