from torch import Tensor

from ndsgd_kernels.backends.cpu import native
from ndsgd_kernels.backends.cpu.conv_sample_grads import conv_sample_grads
from ndsgd_kernels.backends.cpu.weighted_sum import weighted_sum
from ndsgd_kernels.backends.cpu.weighted_weight_grad import has_faster_products
from ndsgd_kernels.common.results import empty_filters
from ndsgd_kernels.common.scaled_products import scaled_conv

FEWEST_CHANNELS = 8
# From which torch's bfloat16 gradient timed 20-30% faster, with its copy.
SCALED_CHANNELS, SCALED_POSITIONS = 128, 49


def weighted_conv(
    x: Tensor,
    g: Tensor,
    weights: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    geometry = kernel_size, stride, padding, dilation, groups
    # With padding, a product takes one tap's input channels as its rows.
    narrowest = min(x.shape[1], g.shape[1]) if any(padding) else g.shape[1]
    if narrowest < FEWEST_CHANNELS * groups:
        # Too narrow for the product's tiles, and so narrow that per-sample gradients are small.
        grads, _ = conv_sample_grads(x, g, *geometry)
        return weighted_sum([grads], weights)[0].to(x.dtype)
    is_large = narrowest >= SCALED_CHANNELS * groups and g.shape[2:].numel() >= SCALED_POSITIONS
    if is_large and has_faster_products(x.dtype):
        return scaled_conv(x, g, weights, *geometry)
    total = empty_filters(x, g, kernel_size, groups)
    native().weighted_conv(x, g, weights, *geometry, total)
    return total
