from typing import Any

from torch import Tensor

from ndsgd_kernels.backends.portable.outer_squared_norms import outer_squared_norms
from ndsgd_kernels.backends.portable.patches import patch_blocks
from ndsgd_kernels.common.results import empty_squared_norms


def conv_squared_norms(x: Tensor, g: Tensor, *settings: Any) -> Tensor:
    squares, groups = empty_squared_norms(x), settings[-1]
    for patches, grad, part in patch_blocks(x, g, squares, *settings):
        part.copy_(outer_squared_norms(patches, grad).view(len(part), groups).sum(1))
    return squares
