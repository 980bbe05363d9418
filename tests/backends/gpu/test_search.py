"""The filter's error bound, and the paths that only the Triton search has."""

import pytest
import torch

import ndsgd_kernels as nk
from tests.backends.gpu.compare import matches_reference
from tests.point_sets import POINT_SETS, assert_exact

pytest.importorskip("triton")
from ndsgd_kernels.backends.triton import candidates, packing, search

ROWS = 450  # more than a list of candidates holds, so the filter runs


def shell(width):
    """Distances from row 0 that differ by less than float16 resolves."""
    rows = torch.nn.functional.normalize(torch.randn(ROWS, width)) * (
        1 + 1e-4 * torch.rand(ROWS, 1)
    )
    rows[100:] *= 3
    rows[0] = 0
    return rows + 5 * (torch.arange(ROWS) < 100)[:, None]


def listed(x, k):
    """Each query's count, and whether it lists each row: [N] and [N, N]."""
    packed = packing.pack(x[None], packing.centre_of(x[None]))
    counts, lists = candidates.find_candidates(packed, packed, 0, *x.shape, k)
    counts, lists = counts[0, : len(x)].cpu(), lists[0, : len(x)].cpu()
    lists = lists.where(torch.arange(lists.shape[1]) < counts[:, None], -1)
    return counts, (lists[:, :, None] == torch.arange(len(x))).any(1)


@pytest.mark.parametrize("kind", [*POINT_SETS, "shell"])
def test_the_filtered_search_is_exact(gpu, kind):
    x = shell(20) if kind == "shell" else POINT_SETS[kind](ROWS, 9)
    found = nk.knn(x[:70].to(gpu), 7, x.to(gpu))
    assert_exact(found, x[:70], x, same_indices=x.dtype != torch.float64)


@pytest.mark.parametrize("width", [1, 3, 70])
def test_packed_rows_are_within_the_bound(gpu, width):
    x = torch.randn(1, 200, width) * 10 ** (8 * torch.rand(200, width) - 8)
    x[0, 0] = 1 + 2.0**-11  # the worst case of rounding
    halves, units, squares = (
        t[0, :200].cpu() for t in packing.pack(x.to(gpu), torch.zeros(1, width, device=gpu))
    )
    packed = halves[:, :width].double() * units[:, None]
    epsilon, gamma = candidates.error_bounds(width)
    shares = (packed - x[0]).norm(dim=1) / packed.norm(dim=1)
    assert 0.99 * epsilon < shares.max() <= epsilon
    torch.testing.assert_close(squares.double(), packed.square().sum(1), rtol=gamma / 4, atol=0)


def test_the_filter_is_sharp_on_ordinary_data(gpu):
    counts, _ = listed(torch.randn(ROWS, 64, device=gpu) + 1000, 20)
    assert counts.min() >= 20
    assert counts.float().mean() < 25


def test_the_lists_hold_the_neighbours_only_thanks_to_the_bound(gpu, monkeypatch):
    x = shell(20)
    nearest = torch.cdist(x.double(), x.double()).topk(7, largest=False).indices
    assert listed(x.to(gpu), 7)[1].gather(1, nearest).all()
    monkeypatch.setattr(candidates, "error_bounds", lambda width: (0.0, 0.0))
    assert not listed(x.to(gpu), 7)[1].gather(1, nearest).all()


@pytest.mark.parametrize(("sets", "rows"), [(1, 300), (3, 100)])
def test_chunks_of_queries_and_of_sets(gpu, monkeypatch, sets, rows):
    monkeypatch.setattr(search, "SCRATCH_BYTES", 1)
    x, shares = torch.randn(sets, rows, 3), []
    matches_reference(gpu, lambda x: nk.lid(x, 4, batched=True, progress=shares.append), x)
    assert shares[:4] == pytest.approx(
        [0, 128 / 300, 256 / 300, 1] if sets == 1 else [0, 1 / 3, 2 / 3, 1]
    )


def test_few_queries_split_the_reference_of_each_set(gpu):
    x, reference = torch.randn(2, 3, 5), torch.randn(2, 5, 1500).mT
    matches_reference(gpu, lambda x, y: nk.knn(x, 100, y, batched=True), x, reference)


def test_a_very_large_k_takes_the_pytorch_search(gpu):
    x, reference = torch.randn(2, 3), torch.randn(search.MAX_K + 5, 3)
    matches_reference(gpu, lambda x, y: (nk.knn(x, len(y), y), nk.lid(x, len(y), y)), x, reference)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("separate", [False, True])
def test_gradients(gpu, deterministic, separate):
    def gradients(*points):
        x, *y = points = [t.clone().requires_grad_() for t in points]
        loss = nk.lid(x, 5, *y).nansum() + nk.knn(x, 3, *y)[0].square().sum()
        return torch.autograd.grad(loss, points)

    points = torch.randn(1 + separate, 30, 70)
    points[:, 1] = points[0, 0]
    torch.use_deterministic_algorithms(deterministic)
    try:
        matches_reference(gpu, gradients, *points, tolerance=1e-4)
    finally:
        torch.use_deterministic_algorithms(False)
