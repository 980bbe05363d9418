from typing import Any

from torch import Tensor

from ndsgd_kernels.backends.portable.numerics import products
from ndsgd_kernels.backends.portable.patches import patch_blocks
from ndsgd_kernels.backends.portable.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.reference.conv_sample_grads import empty_grads


def conv_sample_grads(x: Tensor, g: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    kernel_size, *_, groups = settings
    grads = empty_grads(x, g, kernel_size, groups)
    for patches, grad, part in patch_blocks(x, g, grads, *settings):
        part.copy_(products(grad, patches).view(part.shape))
    return grads, sample_squared_norms([grads])
