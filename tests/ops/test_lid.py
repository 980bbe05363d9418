import math

import pytest
import torch

import ndsgd_kernels as nk
from tests.point_sets import POINT_SETS, hill


@pytest.mark.parametrize("kind", POINT_SETS)
def test_it_is_the_hill_estimate_of_the_search(device, kind):
    x = POINT_SETS[kind](33, 6).to(device)
    estimates, distances, _ = torch.ops.ndsgd.lid(x, None, 5)
    assert estimates.dtype == (torch.float64 if x.dtype == torch.float64 else torch.float32)
    expected = hill(distances)
    torch.testing.assert_close(
        estimates.cpu().double(), expected, rtol=1e-5, atol=0, equal_nan=True
    )


def test_a_worked_example(device):
    reference = torch.tensor([[0.0], [0], [1], [2], [-4], [9]], device=device)
    estimate = nk.lid(reference[:1], 5, reference)
    assert estimate.item() == pytest.approx(3 / math.log(8), rel=1e-6)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**-50, 2.0**50, 2.0**100])
def test_scale_changes_nothing(device, scale):
    x = torch.randn(25, 4, device=device, requires_grad=True)
    plain, scaled = nk.lid(x, 6), nk.lid(x * scale, 6)
    torch.testing.assert_close(scaled, plain)
    gradients = (torch.autograd.grad(estimates.sum(), x)[0] for estimates in (scaled, plain))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "rows",
    [
        [[1.0, 2]] * 3,
        [[1.0, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[0.0], [1], [math.nan]],
        [[0.0], [0], [0]],
    ],
    ids=["all equal", "equidistant", "too few finite", "zeros"],
)
def test_no_estimate_is_nan_with_a_zero_gradient(device, rows):
    x = torch.tensor(rows, device=device, requires_grad=True)
    estimates = nk.lid(x, 2)
    assert estimates.isnan().all()
    estimates.square().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_gradients_skip_neighbours_at_distance_zero(device):
    x = torch.randn(14, 5, device=device, dtype=torch.float64)
    x[1] = x[2] = x[0]
    reference = torch.cat([x[:5], torch.randn_like(x)]).requires_grad_()
    inputs, grad = (x.requires_grad_(), reference), torch.randn_like(x[:, 0])
    total = 0
    for row, indices, weight in zip(x, nk.knn(x, 6, reference)[1], grad, strict=True):
        offsets = row - reference[indices]
        r = offsets[offsets.any(1)].norm(dim=1)
        total = total - weight * len(r) / (r / r[-1]).log().sum()
    expected = torch.autograd.grad(total, inputs)
    torch.testing.assert_close(torch.autograd.grad(nk.lid(x, 6, reference), inputs, grad), expected)


def test_batch_axes(device):
    x = torch.randn(2, 1, 12, 3, device=device, requires_grad=True)
    together, apart = nk.lid(x, 4, batched=True), torch.stack([nk.lid(s[0], 4)[None] for s in x])
    torch.testing.assert_close(together, apart)
    gradients = (torch.autograd.grad(estimates.sum(), x)[0] for estimates in (together, apart))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert nk.lid(x[0, 0, :0], 4, x[1, 0]).shape == (0,)


def test_cosine_ignores_lengths(device):
    unit = torch.nn.functional.normalize(torch.randn(20, 5, device=device))
    stretched = unit * torch.rand(20, 1, device=device).mul(20).exp()
    estimates = nk.lid(stretched, 6, metric="cosine")
    torch.testing.assert_close(estimates, nk.lid(unit, 6), rtol=1e-4, atol=0)
