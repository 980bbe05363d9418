"""Shapes that reach each path of the C++ search, on each instruction set."""

import os
import random
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

import ndsgd_kernels as nk
from ndsgd_kernels.backends import cpu
from ndsgd_kernels.backends.cpu import basis
from ndsgd_kernels.ops.search import empty_neighbours
from tests.point_sets import POINT_SETS, assert_best, assert_exact

pytestmark = pytest.mark.skipif(not cpu.targets(), reason="the C++ extension was not built")

EVERY_KIND = "NDSGD_RANDOM_SHAPES" in os.environ  # which asks for a long run

# queries, reference rows (None for a self-search), features, k
PATHS = {
    "one block": (301, None, 19, 7),
    "pairs of blocks": (900, None, 80, 2),
    "chunks of features": (130, None, 1100, 3),
    "large k": (400, None, 5, 330),
    "blocks of a reference": (37, 2900, 150, 6),
    "split reference": (14, 12_000, 9, 5),
    "few queries": (3, 13_000, 9, 5),
    "tree": (1700, None, 2, 1),
    "tree of a reference": (3000, 850, 1, 1),
    "few points": (23, None, 33, 9),
    "one query": (1, 5000, 40, 11),
}


@pytest.fixture(autouse=True)
def _three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def make(kind, queries, points, width):
    rows = POINT_SETS[kind](queries + (points or 0), width)
    return rows[:queries], rows[queries:] if points else None


def on_each_target(run):
    results = []
    for target in cpu.targets():
        with cpu.target(target):
            results.append(run())
    return results


def assert_all_exact(results, x, reference):
    assert_exact(results[0], x, reference, same_indices=x.dtype != torch.float64)
    for result in results[1:]:
        if x.dtype == torch.float64:
            assert_exact(result, x, reference)
        else:
            torch.testing.assert_close(result, results[0], rtol=2e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", POINT_SETS)
@pytest.mark.parametrize("path", PATHS)
def test_every_path_is_exact_on_hostile_data(path, kind):
    queries, points, width, k = PATHS[path]
    x, reference = make(kind, queries, points, width)
    assert_all_exact(on_each_target(lambda: nk.knn(x, k, reference)), x, reference)


@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
@pytest.mark.parametrize("path", PATHS)
def test_every_path_is_exact_under_every_metric(path, metric):
    queries, points, width, k = PATHS[path]
    kinds = list(POINT_SETS)
    for kind in kinds if EVERY_KIND else kinds[list(PATHS).index(path) % 7 :: 7]:
        x, reference = make(kind, queries, points, width)
        for found in on_each_target(partial(nk.knn, x, k, reference, metric=metric)):
            if reference is None:  # the judge is slow, so it sees the first rows
                assert_best([t[:20] for t in found], x[:20], x, metric, own_rows=True)
            else:
                assert_best([t[:20] for t in found], x[:20], reference, metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("kind", POINT_SETS)
def test_int8_codes_are_exact_with_any_basis(kind, metric):
    x, reference = make(kind, 7, 700, 37)
    x[0] = reference[5]
    excluded = torch.rand(700) < 0.2
    left = reference.masked_fill(excluded[:, None], torch.nan)

    def search(directions):
        found = empty_neighbours(x, 3)
        cpu.native().Index(reference, metric, directions).search(x, excluded, *found, id)
        return found

    # One basis knows nothing of the data, and the other leaves no remainder.
    bases = [torch.linalg.qr(torch.randn(37, n).double()).Q.float().contiguous() for n in (6, 37)]
    for directions in (None, *bases):
        for found in on_each_target(partial(search, directions)):
            assert_best(found, x, left, metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", POINT_SETS)
def test_a_sweep_of_projections_is_exact_with_any_basis(kind, metric):
    x, reference = make(kind, 41, 600, 41)
    size = 41 if len(kind) % 2 else 35
    directions = torch.linalg.qr(torch.randn(41, size).double()).Q.float().contiguous()

    def search(x, reference, directions):
        found = empty_neighbours(x, 3)
        cpu.native().search(x, reference, metric, directions, *found, None, id)
        return found

    for sets in ((x, reference), (reference, None)):
        for same in on_each_target(
            lambda sets=sets: (search(*sets, directions), search(*sets, None))
        ):
            torch.testing.assert_close(*same, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_embeddings_get_a_basis_and_the_same_results(metric, monkeypatch):
    x = (torch.randn(4200, 96) * 0.7 ** torch.arange(96)) @ torch.randn(96, 96) + 1
    assert basis.strong_directions(x, metric) is not None
    assert basis.strong_directions(torch.randn(4200, 96), metric) is None
    expected = nk.knn(x, 4, metric=metric)
    monkeypatch.setattr(basis, "LEAST_PRODUCTS", 0)
    for name in ("_cycles_of_codes", "_cycles_of_sweep"):
        monkeypatch.setattr(basis, name, lambda size, *_: size / 100)
    assert all(map(torch.equal, nk.knn(x, 4, metric=metric), expected))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("width", [2, 40])
def test_many_copies_go_to_the_lowest_indices(metric, width):
    x = torch.randn(5, width)[torch.randint(5, (400,))]
    x[::9], x[7] = torch.randn(45, width), torch.nan

    def searches():
        index = nk.Index(x, metric)
        found = [nk.knn(x, 4, metric=metric), nk.knn(x[:30], 4, x, metric=metric)]
        return [
            *found,
            index.search(x[:9], 4),
            nk.knn(x[1:2] * 2, 4, x, metric=metric),
            nk.lid(x, 3),
        ]

    with nk.backend("reference"):
        expected = searches()
    for result in on_each_target(searches):
        torch.testing.assert_close(result, expected, equal_nan=True)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("rows", "width"), [(150, 60), (700, 300)])
def test_ties_between_one_hot_rows_go_to_the_lowest_indices(metric, rows, width):
    x = torch.eye(width)[torch.randint(width, (rows,))]
    x[3], x[5, 0] = 0, torch.nan

    def searches():
        return nk.knn(x, 9, metric=metric), nk.knn(x[:40], 9, x[40:], metric=metric)

    with nk.backend("reference"):
        expected = searches()
    for result in on_each_target(searches):
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_copies_do_not_make_a_search_quadratic():
    # Scoring these ties one by one would take a minute, which is 600 reports.
    x, reports = torch.randint(2, (300_000, 3)).float(), []
    distances, indices = nk.knn(x, 3, progress=reports.append)
    assert len(reports) < 20
    assert not distances.any()
    assert torch.equal(indices[-1], (x == x[-1]).all(1).nonzero()[:3, 0])


@pytest.mark.parametrize("seed", range(int(os.environ.get("NDSGD_RANDOM_SHAPES", 40))))
def test_random_shapes(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(draw.randint(1, 4))

    def size(least, most):
        return round(least * (most / least) ** draw.random())

    queries, points = size(3, 1500), draw.choice([None, size(2, 3000)])
    width = size(1, max(2, min(700, 3e7 / queries / (points or queries))))
    k = size(2, points or queries - 1)
    x, reference = make(draw.choice(list(POINT_SETS)), queries, points, width)
    results = on_each_target(lambda: nk.knn(x, k, reference))
    assert_all_exact(results, x, reference)

    k = min(k, 9)
    found = [t[:, :k] for t in results[0]]
    grad = torch.randn_like(found[0])

    def backward():
        return torch.ops.ndsgd.knn_backward(grad, x, reference, *found, seed % 3 > 0)

    with nk.backend("reference"):
        expected = backward()
    tolerance = 4 * torch.finfo(x.dtype).eps * (1 if x.itemsize == 2 else queries**0.5)
    for result in on_each_target(backward):
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("path", PATHS)
def test_the_thread_count_changes_no_bit(path):
    queries, points, width, k = PATHS[path]
    x, reference = make("duplicates", queries, points, width)
    inputs = [t.requires_grad_() for t in (x, reference) if t is not None]
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        distances, indices = nk.knn(x, k, reference)
        results.append((distances, indices, *torch.autograd.grad(distances.sum(), inputs)))
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


def test_roundings_that_all_point_one_way():
    # Features halfway between two steps, and nearly equal distances, use up the filter's margin.
    width = 256
    signs = torch.randint(2, (600, width)) * 2.0 - 1
    x = signs[:3].repeat(200, 1) + 2e-4 * signs * torch.rand(600, 1)
    assert_all_exact(on_each_target(lambda: nk.knn(x, 5)), x, None)


def test_distances_that_leave_the_normal_range_tie_by_index():
    for scale in (1e-45, 1.1e38):
        x = torch.randint(-3, 4, (300, 40)) * scale
        with nk.backend("reference"):
            expected = nk.knn(x, 5)
        for result in on_each_target(lambda x=x: nk.knn(x, 5)):
            torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", ["self", "reference", "tree"])
def test_more_than_two_billion_pairs(shape):
    x = torch.randn(66_000, 3 if shape == "tree" else 12)
    reference = torch.randn(33_000, 12) if shape == "reference" else None
    distances, indices = nk.knn(x, 3, reference)
    rows = torch.tensor([0, 32_768, 65_535, 65_536, 65_999])
    with nk.backend("reference"):
        if reference is None:
            expected = [t[:, 1:] for t in nk.knn(x[rows], 4, x)]
        else:
            expected = nk.knn(x[rows], 3, reference)
    torch.testing.assert_close([distances[rows], indices[rows]], expected)


def endless_search(kind, **options):
    """Hours of work in little memory."""
    x = torch.randn(1_000_200).unfold(0, 200, 1)
    if kind == "hostile":
        x = (1e6 * (torch.arange(1_000_200) % 2) + torch.randn(1_000_200)).unfold(0, 200, 1)
    return nk.knn(x[:100_000] if kind == "self" else x, 1, None if kind == "self" else x, **options)


@pytest.mark.parametrize("kind", ["self", "reference", "hostile"])
def test_ctrl_c_stops_a_search(kind):
    shares = []

    def interrupt_soon(share):
        shares.append(share)
        if len(shares) == 1:
            threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            endless_search(kind, progress=interrupt_soon)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert shares[-1] < 0.9
    assert nk.knn(torch.tensor([[0.0], [2.0]]), 1)[0].tolist() == [[2], [2]]


def test_progress_rises_and_its_errors_reach_the_caller():
    shares = []

    def record(share):
        shares.append(share)
        if len(shares) == 3:
            raise LookupError("enough")

    with pytest.raises(LookupError, match="enough"):
        endless_search("reference", progress=record)
    assert 0 <= shares[0] <= shares[1] <= shares[2] < 1
    assert shares[2] > 0


@pytest.mark.skipif("NDSGD_SANITIZED" not in os.environ, reason="part of `make sanitize`")
def test_the_sanitized_build_is_the_one_under_test():
    folder = os.path.abspath(os.environ["NDSGD_SANITIZED"])
    for module in on_each_target(cpu.native):
        assert module.__file__.startswith(folder)
        assert b"__asan_init" in Path(module.__file__).read_bytes()
