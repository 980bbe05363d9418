import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ndsgd_kernels as nk


@given(
    st.integers(2, 12),
    st.integers(1, 3000),
    st.integers(0, 100),
    st.sampled_from(["symmetric", "pair"]),
)
def test_exactly_the_stated_share_moves(classes, samples, percent, kind):
    labels = torch.randint(classes, (samples,))
    noisy = nk.corrupt_labels(labels, nk.noise_matrix(kind, classes, percent / 100))
    assert (noisy != labels).sum() == percent * samples // 100


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("symmetric", [[0.6, 0.2, 0.2], [0.2, 0.6, 0.2], [0.2, 0.2, 0.6]]),
        ("pair", [[0.6, 0.4, 0], [0, 0.6, 0.4], [0.4, 0, 0.6]]),
        ([2, 1, 0], [[0.6, 0, 0.4], [0, 1, 0], [0.4, 0, 0.6]]),
    ],
)
def test_matrices(kind, expected):
    torch.testing.assert_close(nk.noise_matrix(kind, 3, 0.4).float(), torch.tensor(expected))


def test_labels_follow_a_matrix_with_unequal_rates():
    matrix = torch.tensor([[1.0, 0, 0], [0.1, 0.7, 0.2], [0.9, 0, 0.1]])
    labels = torch.arange(60_000) % 3
    counts = torch.bincount(3 * labels + nk.corrupt_labels(labels, matrix), minlength=9).view(3, 3)
    torch.testing.assert_close(counts / 20_000, matrix, atol=0.01, rtol=0)
    assert not counts[matrix == 0].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nk.noise_matrix("pair", 3, 1.5), "rate"),
        (lambda: nk.noise_matrix([0, 0, 1], 3, 0.5), "permutation"),
        (lambda: nk.corrupt_labels(torch.tensor([3]), torch.eye(3)), "0 to 2"),
        (lambda: nk.corrupt_labels(torch.tensor([0]), torch.ones(2, 2)), "row 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
