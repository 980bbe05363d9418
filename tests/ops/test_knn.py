import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ndsgd_kernels as nk
from tests.point_sets import POINT_SETS, assert_exact

EXACT_TIES = {"duplicates", "all equal", "lattice", "last bits"}


@pytest.mark.parametrize("kind", POINT_SETS)
def test_a_self_search_is_exact(device, kind):
    x = POINT_SETS[kind](45, 9).to(device)
    assert_exact(nk.knn(x, 4), x, same_indices=kind in EXACT_TIES)


@pytest.mark.parametrize("kind", POINT_SETS)
def test_a_search_of_a_reference_is_exact(device, kind):
    x, reference = POINT_SETS[kind](77, 18).to(device).split([7, 70])
    assert_exact(nk.knn(x, 3, reference), x, reference, same_indices=kind in EXACT_TIES)


@settings(max_examples=8)
@given(
    st.integers(2, 40), st.integers(1, 40), st.integers(0, 2**16), st.sampled_from(list(POINT_SETS))
)
def test_any_shape_is_exact(device, rows, width, seed, kind):
    torch.manual_seed(seed)
    x = POINT_SETS[kind](rows, width).to(device)
    assert_exact(nk.knn(x, 1 + seed % (rows - 1)), x)


def test_a_large_offset_loses_nothing(device):
    x = torch.tensor([[512695.0], [512804.0]], device=device)
    assert nk.knn(x, 1)[0].tolist() == [[109], [109]]


def test_every_other_row_can_be_a_neighbour(device):
    x = torch.randn(19, 3, device=device)
    assert_exact(nk.knn(x, 18), x)
    assert_exact(nk.knn(x[:2], 19, x), x[:2], x)


def test_non_finite_rows_leave_gaps(device):
    x = torch.tensor([[0.0], [math.nan], [3.0], [math.inf]], device=device)
    distances, indices = nk.knn(x, 2)
    assert indices.tolist() == [[2, -1], [-1, -1], [0, -1], [-1, -1]]
    assert distances[0::2].tolist() == [[3, math.inf]] * 2
    assert distances[1::2].isnan().all()
    assert_exact(nk.knn(x, 2, x[1::2]), x, x[1::2])


def test_empty_inputs(device):
    y = torch.randn(5, 3, device=device, requires_grad=True)
    distances, indices = nk.knn(y[:0], 2, y)
    assert distances.shape == indices.shape == (0, 2)
    assert not torch.autograd.grad(distances.sum(), y)[0].any()
    assert nk.knn(y.expand(0, 5, 3), 2, batched=True)[0].shape == (0, 5, 2)
    assert nk.knn(y[:3, :0], 2)[1].tolist() == [[1, 2], [0, 2], [0, 1]]


@pytest.mark.parametrize("shared", [None, False, True], ids=["self", "own", "shared"])
def test_each_set_of_a_batch_is_searched_alone(device, shared):
    x, y = torch.randn(2, 2, 9, 5, device=device), torch.randn(2, 2, 11, 5, device=device)
    reference = None if shared is None else y[0, 0] if shared else y
    distances, indices = nk.knn(x, 3, reference, batched=True)
    assert distances.shape == (2, 2, 9, 3)
    for at in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        own = y[at] if shared is False else reference
        assert_exact((distances[at], indices[at]), x[at], own)


def test_a_row_does_not_depend_on_the_other_queries(device):
    x, reference = torch.randn(20, 21, device=device), torch.randn(50, 21, device=device)
    alone = nk.knn(x[3:4], 4, reference)
    x[0], x[1], x[9] = 1e30, math.nan, 0
    for one, among in zip(alone, nk.knn(x, 4, reference), strict=True):
        assert torch.equal(one[0], among[3])


@pytest.mark.parametrize(
    "layout",
    [
        lambda t: t.T[:12],
        lambda t: t[::2, 1::3],
        lambda t: t[1:14, 2:9],
        lambda t: t[:1].expand(9, -1),
        lambda t: t[:12, :1].expand(-1, 5),
    ],
    ids=["transposed", "stepped", "sliced", "equal rows", "equal features"],
)
def test_strides_change_nothing(device, layout):
    strided = layout(torch.randn(24, 20, device=device)).requires_grad_()
    results = []
    for x in (strided, strided.detach().contiguous().requires_grad_()):
        distances, indices = nk.knn(x, 3)
        grad = torch.arange(3.0, device=device).expand_as(distances)
        results.append((distances, indices, *torch.autograd.grad(distances, x, grad)))
    torch.testing.assert_close(*results)


def test_cosine_keeps_small_angles(device):
    x = (1 + 1e-4 * torch.randn(30, 8)) * 10 ** torch.linspace(-30, 30, 30)[:, None]
    unit = torch.nn.functional.normalize(x.double(), eps=0)
    pairs = (unit[:, None] - unit).square().sum(-1).fill_diagonal_(math.inf) / 2
    distances, indices = nk.knn(x.to(device), 3, metric="cosine")
    expected = pairs.topk(3, largest=False)
    torch.testing.assert_close(distances.cpu(), expected.values.float(), rtol=1e-5, atol=0)
    assert torch.equal(indices.cpu(), expected.indices)


def test_cosine_of_parallel_opposite_and_zero_rows(device):
    x = torch.tensor([[1.0, 3], [7, 21], [-3, 1], [-2, -6], [0, 0]], device=device)
    distances, indices = nk.knn(x.requires_grad_(), 3, metric="cosine")
    assert distances[0].tolist() == [0, 1, 2]
    assert indices[[0, 4]].tolist() == [[1, 2, 3], [-1, -1, -1]]
    assert torch.autograd.grad(distances.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("own", [True, False], ids=["self", "reference"])
def test_gradients_are_those_of_the_gathered_distances(device, dtype, own):
    points = torch.randn(30, 37, device=device).to(dtype).requires_grad_()
    wide = points.detach().double().requires_grad_()
    x, y = (slice(None), slice(None)) if own else (slice(8), slice(8, None))
    distances, indices = nk.knn(points[x], 4, None if own else points[y])
    grad = torch.randn_like(distances)
    distances.backward(grad)
    (wide[x][:, None] - wide[y][indices]).norm(dim=-1).backward(grad.double())
    torch.testing.assert_close(points.grad, wide.grad.to(dtype))


def test_pairs_at_no_distance_or_none_at_all_have_no_gradient(device):
    x = torch.tensor([[1.0, 1], [1, 1], [4, 5], [math.nan, 0]], device=device, requires_grad=True)
    nk.knn(x, 3)[0].sum().backward()
    expected = torch.tensor([[-1.2, -1.6], [-1.2, -1.6], [2.4, 3.2], [0, 0]], device=device)
    torch.testing.assert_close(x.grad, expected)


def test_a_fixed_reference_gets_no_gradient_and_changes_no_other(device):
    x, y = (torch.randn(n, 4, device=device, requires_grad=True) for n in (5, 9))
    both = torch.autograd.grad(nk.knn(x, 2, y)[0].sum(), (x, y))
    torch.testing.assert_close(
        torch.autograd.grad(nk.knn(x, 2, y.detach())[0].sum(), x)[0], both[0]
    )
    torch.testing.assert_close(
        torch.autograd.grad(nk.knn(x.detach(), 2, y)[0].sum(), y)[0], both[1]
    )


def test_the_backward_op_skips_indices_out_of_range(device):
    x, ones = torch.randn(4, 3, device=device), torch.ones(4, 2, device=device)
    indices = torch.tensor(
        [[-7, 4], [2**32, 2**62], [-1, -(2**63)], [2**31, 2**32 + 1]], device=device
    )
    for gradient in torch.ops.ndsgd.knn_backward(ones, x, x + 1, ones, indices, True):
        assert not gradient.any()


def test_progress_ends_at_one(device):
    shares = []
    nk.knn(torch.randn(9, 2, device=device), 2, progress=shares.append)
    assert shares == sorted(shares)
    assert shares[-1] == 1
