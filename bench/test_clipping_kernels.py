"""The kernels under `attach`, beside the unclipped work that they replace."""

from functools import partial

import pytest
import torch

from ndsgd_kernels.ops.add_noise import add_noise
from ndsgd_kernels.ops.affine_sample_grads import affine_sample_grads
from ndsgd_kernels.ops.conv_sample_grads import conv_sample_grads
from ndsgd_kernels.ops.conv_squared_norms import conv_squared_norms
from ndsgd_kernels.ops.outer_squared_norms import outer_squared_norms
from ndsgd_kernels.ops.weighted_conv import weighted_conv
from ndsgd_kernels.ops.weighted_sum import weighted_sum
from ndsgd_kernels.ops.weighted_weight_grad import weighted_weight_grad

BUDGET = 0.3

# B, T, m, n
LINEAR = {
    "mlp": (128, 1, 1024, 1024),
    "transformer": (32, 128, 1024, 256),
    "gpt2": (4, 128, 768, 3072),
    "lora": (8, 128, 768, 8),
}
# B, Cin, Cout, side, kernel, stride, padding, groups
EARLY_CONVOLUTIONS = {
    "first-3x3": (64, 3, 64, 32, 3, 1, 1, 1),
    "stem-7x7": (8, 3, 64, 224, 7, 2, 3, 1),
    "patches-16x16": (8, 3, 192, 224, 16, 16, 0, 1),
    "64ch-32px": (32, 64, 64, 32, 3, 1, 1, 1),
    "pointwise": (32, 144, 24, 32, 1, 1, 0, 1),
    "depthwise": (32, 144, 144, 32, 3, 1, 1, 144),
}
LATE_CONVOLUTIONS = {
    "128ch-16px": (32, 128, 128, 16, 3, 1, 1, 1),
    "196ch-8px": (64, 196, 196, 8, 3, 1, 1, 1),
    "strided-8px": (32, 256, 512, 8, 3, 2, 1, 1),
    "512ch-4px": (32, 512, 512, 4, 3, 1, 1, 1),
}
FORMATS = {"planar": torch.contiguous_format, "channels_last": torch.channels_last}


def convolution(sizes, memory_format=torch.contiguous_format):
    """The ops' arguments, and torch's weight gradient of the batch."""
    samples, inputs, outputs, side, kernel, stride, padding, groups = sizes
    output_side = (side + 2 * padding - kernel) // stride + 1
    x, g, weight = (
        torch.randn(first, second, size, size).contiguous(memory_format=memory_format)
        for first, second, size in [
            (samples, inputs, side),
            (samples, outputs, output_side),
            (outputs, inputs // groups, kernel),
        ]
    )
    settings = [stride] * 2, [padding] * 2, [1, 1]
    rest = False, [0, 0], groups, [False, True, False]
    plain = partial(torch.ops.aten.convolution_backward, g, x, weight, None, *settings, *rest)
    return (x, g, [kernel] * 2, *settings, groups), {"torch": plain}


@pytest.mark.parametrize("sizes", LINEAR.values(), ids=LINEAR)
def test_linear(race, sizes):
    samples, positions, *widths = sizes
    a, g = (torch.randn(samples, positions, width) for width in widths)
    weights = torch.rand(samples)
    peers = {"torch": lambda: a.flatten(0, 1).T @ g.flatten(0, 1)}
    table = "outer_squared_norms + weighted_weight_grad"
    race(
        table,
        lambda: (outer_squared_norms(a, g), weighted_weight_grad(a, g, weights)),
        peers,
        BUDGET,
    )


@pytest.mark.parametrize("memory_format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("sizes", EARLY_CONVOLUTIONS.values(), ids=EARLY_CONVOLUTIONS)
def test_conv_sample_grads(race, sizes, memory_format):
    arguments, peers = convolution(sizes, memory_format)
    weights = torch.rand(sizes[0])
    table = "conv_sample_grads + weighted_sum"
    race(table, lambda: weighted_sum([conv_sample_grads(*arguments)[0]], weights), peers, BUDGET)


@pytest.mark.parametrize("sizes", LATE_CONVOLUTIONS.values(), ids=LATE_CONVOLUTIONS)
def test_conv_squared_norms(race, sizes):
    arguments, peers = convolution(sizes)
    race("conv_squared_norms", partial(conv_squared_norms, *arguments), peers, BUDGET)


@pytest.mark.parametrize("sizes", LATE_CONVOLUTIONS.values(), ids=LATE_CONVOLUTIONS)
def test_weighted_conv(race, sizes):
    (x, g, *geometry), peers = convolution(sizes)
    ours = partial(weighted_conv, x, g, torch.rand(len(x)), *geometry)
    race("weighted_conv", ours, peers, BUDGET)


@pytest.mark.parametrize("layer", ["layer-norm", "group-norm"])
def test_affine_sample_grads(race, layer):
    if layer == "layer-norm":
        (x, g), (mean, rstd) = torch.randn(2, 32, 128, 256), torch.rand(2, 32, 128, 1)
    else:
        (x, g), (mean, rstd) = torch.randn(2, 64, 64, 1024).mT, torch.rand(2, 64, 1, 64)
    peers = {"eager": lambda: (((x - mean) * rstd * g).sum(1), g.sum(1))}
    race("affine_sample_grads", partial(affine_sample_grads, x, g, mean, rstd), peers, BUDGET)


@pytest.mark.parametrize("count", [2_000_000, 32_000_000])
def test_add_noise(race, count):
    grad, noise = torch.zeros(2, count)
    ours = partial(add_noise, [grad], [1.0], [0.1], [0], torch.tensor([1, 0]))
    peers = {"torch": lambda: grad.add_(noise.normal_(), alpha=0.1)}
    race(
        "add_noise", ours, peers, BUDGET, note=lambda s: f"| {s['ours'] / count * 1e9:.2f} ns each"
    )
