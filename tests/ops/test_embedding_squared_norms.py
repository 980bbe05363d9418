import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ndsgd_kernels.ops.embedding_squared_norms import embedding_squared_norms
from tests.ops.samples import (
    assert_squares,
    dtypes,
    each_dtype,
    each_layout,
    layouts,
    randn,
    squares_of,
)

pytestmark = pytest.mark.clipping_op


def check(g, vocabulary, padding_idx):
    ids = torch.randint(vocabulary, g.shape[1::-1], device=g.device).T
    tables = torch.nn.functional.one_hot(ids, vocabulary).double().mT @ g.double()
    if padding_idx != -1:
        tables[:, padding_idx] = 0
    assert_squares(embedding_squared_norms(ids, g, padding_idx), squares_of(tables), g.dtype)


@each_dtype
@each_layout
def test_matches_the_tables_gradient(device, dtype, layout):
    check(randn(device, 3, 45, 37, dtype=dtype, layout=layout), 20, 3)


@given(
    shape=st.tuples(st.integers(0, 4), st.integers(0, 70), st.integers(0, 40)),
    vocabulary=st.integers(1, 50),
    padding_idx=st.sampled_from([-1, 0]),
    dtype=dtypes,
    layout=layouts,
)
def test_any_shape(device, shape, vocabulary, padding_idx, dtype, layout):
    check(randn(device, *shape, dtype=dtype, layout=layout), vocabulary, padding_idx)


def test_squares_beyond_float32(device):
    check(randn(device, 2, 9, 20) * torch.tensor([1e30, 1e-30], device=device).view(2, 1, 1), 4, -1)


def test_a_nan_counts_unless_it_is_padding(device):
    ids, g = (
        torch.tensor([[0, 2**40], [1, 2**40]], device=device),
        torch.ones(2, 2, 3, device=device),
    )
    g[:, 0] = torch.nan
    squares = embedding_squared_norms(ids, g, 0)
    assert squares[0] == 3
    assert squares[1].isnan()
