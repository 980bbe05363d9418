import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.ops.affine_sample_grads import affine_sample_grads
from tests.ops.samples import assert_rounded, dtypes, each_dtype, layouts, randn

pytestmark = pytest.mark.clipping_op

# The axes of [B, T, C] that a statistic varies along.
STATISTICS = {"layer": "BT", "group": "BC", "batch": "C", "full": "BTC", "none": None}


def check(device, shape, varies, dtype, x_layout, g_layout):
    x, g = (randn(device, *shape, dtype=dtype, layout=layout) for layout in (x_layout, g_layout))
    mean, rstd = (
        axes
        and randn(
            device,
            *(n if axis in axes else 1 for axis, n in zip("BTC", shape, strict=True)),
            dtype=accumulator(dtype),
        )
        for axes in varies
    )
    normalised = (x.double() - (0 if mean is None else mean)) * (1 if rstd is None else rstd)
    dweight, dbias = affine_sample_grads(x, g, mean, rstd)
    assert_rounded(dweight, (g * normalised).sum(1), accumulator(dtype), term=1)
    assert_rounded(dbias, g.double().sum(1), accumulator(dtype), term=1)


@each_dtype
@pytest.mark.parametrize("axes", STATISTICS.values(), ids=STATISTICS)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_matches_the_formula(device, dtype, axes, layout):
    check(device, (3, 37, 21), (axes, axes), dtype, layout, layout)


@pytest.mark.parametrize("shape", [(2, 1100, 40), (2, 19, 1100), (5, 1, 9)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_several_tiles(device, shape, layout):
    check(device, shape, ("BT", "BC"), torch.float32, layout, "contiguous")


@given(
    shape=st.tuples(st.integers(0, 3), st.integers(0, 40), st.integers(0, 40)),
    varies=st.tuples(*[st.sampled_from(list(STATISTICS.values()))] * 2),
    dtype=dtypes,
    x_layout=layouts,
    g_layout=layouts,
)
def test_any_shape(device, shape, varies, dtype, x_layout, g_layout):
    check(device, shape, varies, dtype, x_layout, g_layout)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_large_mean_and_an_expanded_gradient(device, layout):
    x = randn(device, 2, 21, 5, layout=layout) + 1e5
    g, mean = torch.ones((), device=device).expand_as(x), torch.full((1, 1, 1), 1e5, device=device)
    dweight, dbias = affine_sample_grads(x, g, mean, None)
    assert_rounded(dweight, (x.double() - 1e5).sum(1), torch.float32)
    assert (dbias == 21).all()
