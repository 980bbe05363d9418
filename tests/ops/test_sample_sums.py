"""sample_squared_norms and weighted_sum."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.ops.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.ops.weighted_sum import weighted_sum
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


def check(grads):
    assert_squares(sample_squared_norms(grads), squares_of(*grads))
    weights = randn(grads[0].device, len(grads[0]), layout="gaps")
    for total, grad in zip(weighted_sum(grads, weights), grads, strict=True):
        assert total.is_contiguous()
        expected = torch.tensordot(weights.double(), grad.double(), 1)
        assert_rounded(total, expected, grad.dtype, term=1)


@each_dtype
@each_layout
def test_matches_the_formula(device, dtype, layout):
    shapes = [(), (1,), (37,), (19, 5, 3, 3), (0, 4), (67, 70)]
    check([randn(device, 7, *shape, dtype=dtype, layout=layout) for shape in shapes])


@given(
    samples=st.integers(0, 20),
    tensors=st.lists(
        st.tuples(st.lists(st.integers(0, 9), max_size=3), dtypes, layouts), min_size=1, max_size=3
    ),
)
def test_any_list(device, samples, tensors):
    check([randn(device, samples, *shape, dtype=d, layout=layout) for shape, d, layout in tensors])


def test_expanded_gradients(device):
    check([randn(device, 1, 40).expand(5, 40), randn(device, 5, 1, 3).expand(5, 33, 3)])


@pytest.mark.parametrize("scale", [1e-30, 1e-21, 1e19, 1e37])
def test_squares_beyond_float32(device, scale):
    grad = randn(device, 6, 100)
    grad[::2] *= scale
    assert_squares(sample_squared_norms([grad]), squares_of(grad))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_propagate(device, value):
    grad = randn(device, 5, 50)
    grad[3, 49] = value
    expected = squares_of(grad)
    torch.testing.assert_close(
        sample_squared_norms([grad]), expected, rtol=1e-5, atol=0, equal_nan=True
    )
    (total,) = weighted_sum([grad], torch.zeros(5, device=device))
    assert total.isnan().tolist() == [False] * 49 + [True]
