"""conv_sample_grads, conv_squared_norms and weighted_conv."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.ops.conv_sample_grads import conv_sample_grads
from ndsgd_kernels.ops.conv_squared_norms import conv_squared_norms
from ndsgd_kernels.ops.weighted_conv import weighted_conv
from tests.ops.samples import (
    assert_rounded,
    assert_squares,
    dtypes,
    each_dtype,
    each_layout,
    laid_out,
    layouts,
    randn,
    squares_of,
)

pytestmark = pytest.mark.clipping_op


@dataclass
class Layer:
    inputs: int
    outputs: int
    size: tuple
    kernel_size: tuple | int
    stride: tuple | int = 1
    padding: tuple | int = 0
    dilation: tuple | int = 1
    groups: int = 1

    @property
    def settings(self):
        values = self.kernel_size, self.stride, self.padding, self.dilation
        return *(
            [v] * len(self.size) if isinstance(v, int) else list(v) for v in values
        ), self.groups

    def convolve(self, x):
        kernel_size, *settings, groups = self.settings
        weight = x.new_zeros(self.outputs, self.inputs // groups, *kernel_size).requires_grad_()
        return weight, torch.convolution(
            x, weight, None, *settings, False, [0] * len(self.size), groups
        )

    def tensors(self, device, samples=2, **options):
        shape = self.convolve(torch.zeros(1, self.inputs, *self.size))[1].shape[1:]
        x = randn(device, samples, self.inputs, *self.size, **options)
        return x, randn(device, samples, *shape, **options)

    def autograd(self, x, g):
        pairs = zip(map(self.convolve, x.double().split(1)), g.double().split(1), strict=True)
        return torch.stack([torch.autograd.grad(y, weight, dy)[0] for (weight, y), dy in pairs])

    def check(self, x, g):
        expected = self.autograd(x, g)
        grads, squares = conv_sample_grads(x, g, *self.settings)
        assert_rounded(grads, expected, accumulator(x.dtype))
        assert_squares(squares, squares_of(expected), x.dtype)
        assert_squares(conv_squared_norms(x, g, *self.settings), squares_of(expected), x.dtype)

        # Powers of two, as some backends round a scaled copy to bfloat16.
        weights = laid_out(2.0 ** -torch.randint(4, (len(x),), device=x.device), "gaps")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            total = weighted_conv(x, g, weights, *self.settings)
        assert total.is_contiguous()
        assert_rounded(total, torch.tensordot(weights.double(), expected, 1), x.dtype, term=1)


# One for each way to the norm.
METHODS = {
    "product": Layer(3, 21, (13, 12), 3, padding=1),
    "pointwise": Layer(9, 20, (11, 13), 1),
    "depthwise": Layer(19, 19, (9, 7), 3, padding=1, groups=19),
    "shifted-gram": Layer(40, 50, (4, 5), 3, padding=1),
    "patch-gram": Layer(40, 70, (7, 6), 3, stride=2, padding=1),
}
OTHERS = {
    "one-channel": Layer(1, 32, (20, 20), 3),
    "one-output": Layer(5, 1, (6, 6), 3),
    "stem": Layer(3, 16, (21, 23), 7, stride=2, padding=3),
    "patches": Layer(3, 80, (16, 25), 8, stride=8),
    "strided-pointwise": Layer(70, 90, (6, 7), 1, stride=2),
    "padded-pointwise": Layer(70, 90, (2, 3), 1, padding=1),
    "many-blocks": Layer(90, 270, (4, 4), 3, padding=1),
    "grouped": Layer(12, 51, (8, 8), 3, padding=1, groups=3),
    "grouped-gram": Layer(80, 100, (3, 4), 3, padding=1, groups=2),
    "small-groups": Layer(34, 51, (6, 6), 3, padding=1, groups=17),
    "multiplier": Layer(9, 18, (19, 18), 5, stride=2, padding=2, groups=9),
    "valid-gram": Layer(50, 60, (6, 5), (3, 2)),
    "dilated-gram": Layer(50, 60, (5, 6), 3, padding=(2, 7), dilation=(2, 7)),
    "growing-gram": Layer(50, 60, (2, 3), 3, padding=2),
    "one-position": Layer(20, 30, (3, 3), 3),
    "1d": Layer(4, 6, (300,), 5, stride=2, padding=3, dilation=2),
    "1d-gram": Layer(50, 60, (19,), 4, padding=1),
    "3d": Layer(2, 5, (4, 5, 6), (2, 3, 1), stride=(1, 2, 3), padding=(1, 0, 2)),
    "3d-gram": Layer(30, 40, (2, 3, 3), 3, padding=1),
}
each_method = pytest.mark.parametrize("layer", METHODS.values(), ids=METHODS)


@each_method
@each_dtype
def test_each_dtype(device, layer, dtype):
    layer.check(*layer.tensors(device, dtype=dtype))


@each_method
@each_layout
def test_each_layout(device, layer, layout):
    layer.check(*layer.tensors(device, layout=layout))


@pytest.mark.parametrize("layer", OTHERS.values(), ids=OTHERS)
def test_kinds_of_layer(device, layer):
    layer.check(*layer.tensors(device))


@pytest.mark.parametrize("padding", [0, 1])
def test_samples_in_several_batches(device, padding):
    layer = Layer(100, 140, (7, 6), 3, padding=padding)
    layer.check(*layer.tensors(device, samples=17))


def test_a_wide_bfloat16_layer(device):
    layer = Layer(128, 130, (7, 7), 2, padding=1)
    layer.check(*layer.tensors(device, dtype=torch.bfloat16))


@st.composite
def layers(draw):
    axes = draw(st.integers(1, 3))
    kernel, stride, padding, dilation, extra = (
        draw(st.tuples(*[st.integers(low, high)] * axes))
        for low, high in [(1, 3), (1, 3), (0, 2), (1, 2), (0, 6 - axes)]
    )
    spans = zip(kernel, padding, dilation, extra, strict=True)
    size = tuple(max(1, d * (k - 1) + 1 - 2 * p) + more for k, p, d, more in spans)
    groups = draw(st.sampled_from([1, 1, 2, 9]))
    inputs, outputs = (groups * draw(st.integers(1, 40 // groups)) for _ in range(2))
    return Layer(inputs, outputs, size, kernel, stride, padding, dilation, groups)


@given(layer=layers(), dtype=dtypes, layout=layouts)
def test_any_layer(device, layer, dtype, layout):
    layer.check(*layer.tensors(device, dtype=dtype, layout=layout))


@each_method
@pytest.mark.parametrize("scales", [(1e15, 1e15), (1e25, 1e-25), (1, 1e-22), (1, 0)], ids=str)
def test_squares_beyond_float32(device, layer, scales):
    x, g = layer.tensors(device)
    x[1] *= scales[0]
    g[1] *= scales[1]
    layer.check(x, g)


@each_method
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_stay_in_their_sample(device, layer, value):
    x, g = layer.tensors(device, samples=3)
    x[1, -1, 2, 2] = value
    for squares in (
        conv_squared_norms(x, g, *layer.settings),
        conv_sample_grads(x, g, *layer.settings)[1],
    ):
        assert squares.isfinite().tolist() == [True, False, True]
    assert weighted_conv(x, g, x.new_zeros(3), *layer.settings).isnan().any()


def test_no_samples(device):
    layer = METHODS["product"]
    x, g = layer.tensors(device, samples=0)
    grads, squares = conv_sample_grads(x, g, *layer.settings)
    assert grads.shape == (0, 21, 3, 3, 3)
    assert not weighted_conv(x, g, x.new_empty(0), *layer.settings).any()
    assert squares.shape == conv_squared_norms(x, g, *layer.settings).shape == (0,)
