"""outer_squared_norms and weighted_weight_grad."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.ops.outer_squared_norms import grouped_squared_norms, outer_squared_norms
from ndsgd_kernels.ops.weighted_weight_grad import grouped_weight_grads, weighted_weight_grad
from tests.ops.samples import (
    assert_rounded,
    assert_squares,
    dtypes,
    each_dtype,
    each_layout,
    layouts,
    randn,
    squares_of,
)

pytestmark = pytest.mark.clipping_op

# T, m, n: row norms, the Gram form, and the streamed product.
FORMS = pytest.mark.parametrize(
    "sizes", [(1, 70, 33), (3, 90, 101), (18, 150, 141), (140, 7, 35)], ids=str
)


def factors(device, samples, positions, m, n, **options):
    return (randn(device, samples, positions, width, **options) for width in (m, n))


def products(a, g):
    return a.double().mT @ g.double()


def check(a, g):
    assert_squares(outer_squared_norms(a, g), squares_of(products(a, g)), a.dtype)
    weights = randn(a.device, len(a), layout="gaps")
    total = weighted_weight_grad(a, g, weights)
    assert total.is_contiguous()
    assert_rounded(total, torch.tensordot(weights.double(), products(a, g), 1), a.dtype, term=1)


@FORMS
@each_dtype
def test_each_dtype(device, sizes, dtype):
    check(*factors(device, 3, *sizes, dtype=dtype))


@FORMS
@each_layout
def test_each_layout(device, sizes, layout):
    check(*factors(device, 3, *sizes, layout=layout))


@pytest.mark.parametrize(
    "sizes", [(270, 530, 610), (300, 400, 280), (20, 128, 3), (1, 1, 1)], ids=str
)
def test_several_blocks(device, sizes):
    check(*factors(device, 2, *sizes))


@given(
    samples=st.integers(0, 4),
    positions=st.integers(0, 20),
    widths=st.tuples(st.integers(0, 80), st.integers(0, 80)),
    dtype=dtypes,
    layout=st.tuples(layouts, layouts),
)
def test_any_shape(device, samples, positions, widths, dtype, layout):
    pairs = zip(widths, layout, strict=True)
    check(*(randn(device, samples, positions, n, dtype=dtype, layout=each) for n, each in pairs))


def test_several_layers_at_once(device):
    shapes = [(1, 24, 8), (3, 96, 80), (40, 8, 16), (5, 7, 33)]
    layers = [tuple(factors(device, 3, *shape)) for shape in shapes * 2]
    layers.append(tuple(factors(device, 3, 3, 96, 80, dtype=torch.bfloat16)))
    layers.append(tuple(factors(device, 3, 3, 96, 80, layout="offset")))
    inputs, grads = map(list, zip(*layers, strict=True))
    exact, weights = list(map(products, inputs, grads)), randn(device, 3)
    assert_squares(grouped_squared_norms(inputs, grads), squares_of(*exact))
    totals = grouped_weight_grads(inputs, grads, weights)
    for total, each, a in zip(totals, exact, inputs, strict=True):
        assert_rounded(total, torch.tensordot(weights.double(), each, 1), a.dtype, term=1)


def test_wide_bfloat16_layers(device):
    """Some backends round a scaled copy to bfloat16, which powers of two survive."""
    a, g = factors(device, 3, 5, 200, 193, dtype=torch.bfloat16, layout="gaps")
    weights = torch.tensor([1.0, 0.25, 2.0**-30], device=device)
    with torch.autocast(device.type, torch.float16):
        total = weighted_weight_grad(a, g, weights)
    assert_rounded(total, torch.tensordot(weights.double(), products(a, g), 1), a.dtype)


def test_expanded_factors(device):
    check(randn(device, 1, 9, 70).expand(3, 9, 70), randn(device, 3, 1, 1).expand(3, 9, 80))


@FORMS
@pytest.mark.parametrize(
    "scales", [(1e15, 1e15), (1e25, 1e-25), (1e-25, 1e10), (1, 1e-22), (1, 0)], ids=str
)
def test_squares_beyond_float32(device, sizes, scales):
    a, g = factors(device, 3, *sizes)
    a[1] *= scales[0]
    g[1] *= scales[1]
    assert_squares(outer_squared_norms(a, g), squares_of(products(a, g)))


def test_terms_that_cancel(device):
    """Inputs with a common offset and gradients that sum to zero, as before a normalisation."""
    a, g = factors(device, 2, 16, 200, 200)
    a, g = a + 1000, g - g.mean(1, keepdim=True)
    torch.testing.assert_close(
        outer_squared_norms(a, g), squares_of(products(a, g)), rtol=1e-4, atol=0
    )


@FORMS
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_stay_in_their_sample(device, sizes, value):
    a, g = factors(device, 3, *sizes)
    g[1, -1, -1] = value
    assert outer_squared_norms(a, g).isfinite().tolist() == [True, False, True]
    total = weighted_weight_grad(a, g, torch.zeros(3, device=device))
    assert total[:, -1].isnan().all()
    assert not total[:, :-1].any()
