import copy
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ndsgd_kernels as nk
from ndsgd_kernels import index as index_module

METRICS = pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@METRICS
@pytest.mark.parametrize(
    ("queries", "rows", "width"),
    [(1, 9000, 70), (19, 500, 33), (300, 600, 5), (40, 3000, 2), (2, 3, 1)],
)
def test_it_gives_what_knn_gives(metric, queries, rows, width):
    x, y = torch.randn(queries, width), torch.randn(rows, width)
    y[1, 0] = math.nan
    index = nk.Index(y, metric)
    assert_same(index.search(x, 3), nk.knn(x, 3, y, metric=metric))
    assert_same(index.search(x.double(), 3), nk.knn(x.double(), 3, y.double(), metric=metric))
    assert index.search(x[:0], 3)[0].shape == (0, 3)


@METRICS
def test_excluded_rows_are_left_out(device, metric):
    x, y = torch.randn(3, 5, device=device), torch.randn(60, 5, device=device)
    index, kept = nk.Index(y, metric), torch.arange(60, device=device)[::7]
    exclude = torch.ones(60, dtype=torch.bool, device=device).index_fill(0, kept, False)
    distances, indices = index.search(x, 10, exclude=exclude)
    expected, local = nk.knn(x, 9, y[kept], metric=metric)
    torch.testing.assert_close((distances[:, :9], indices[:, :9]), (expected, kept[local]))
    assert (indices[:, 9] == -1).all()


@METRICS
def test_within_finds_every_match(metric, monkeypatch):
    monkeypatch.setattr(index_module, "MOST_PAIRS", 600)
    x, y = torch.randint(-3, 4, (25, 3)).float(), torch.randint(-3, 4, (400, 3)).float()
    x[3], exclude = math.nan, torch.rand(400) < 0.1
    index = nk.Index(y, metric)
    values, order = index.search(x, 400, exclude=exclude)
    for radius in (-1, 0, 1, 3, math.inf, -math.inf):
        inside = (values >= radius if metric == "inner_product" else values <= radius) & (
            order >= 0
        )
        distances, indices, offsets = index.within(x, radius, exclude=exclude)
        assert_same((distances, indices), (values[inside], order[inside]))
        assert offsets.tolist() == [0, *inside.sum(1).cumsum(0).tolist()]
    assert index.within(np.zeros((0, 3)), 1)[2].tolist() == [0]


def test_a_row_at_the_radius_matches(device):
    index = nk.Index(torch.tensor([[0.1], [0.05], [0.2]], device=device))
    assert index.within(torch.zeros(1, 1, device=device), torch.tensor(0.1))[1].tolist() == [1, 0]


def test_it_keeps_its_own_copy_and_pickles():
    y = np.random.default_rng(0).normal(size=(200, 8)).astype("f4")
    index, x = nk.Index(y, "cosine"), torch.randn(4, 8)
    expected = nk.knn(x, 5, y, metric="cosine")
    y[:] = 0
    torch.save(index.state_dict(), file := io.BytesIO())
    other = nk.Index([[1.0]])
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for twin in (index, other, pickle.loads(pickle.dumps(index)), copy.deepcopy(index)):
        assert_same(twin.search(x, 5), expected)


def test_several_threads_at_once():
    index, batches = nk.Index(torch.randn(5000, 40)), torch.randn(24, 3, 40)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: index.search(x, 7), batches))
    assert_same(results, [index.search(x, 7) for x in batches])


def test_inference_mode_searches_the_packed_rows(monkeypatch):
    x, y = torch.randn(4, 3), torch.randn(40, 3)
    expected = nk.knn(x, 2, y)
    monkeypatch.delattr(index_module, "find")
    with torch.inference_mode():
        assert_same(nk.Index(y).search(x + 0, 2), expected)


def test_queries_get_gradients():
    x, y = torch.randn(4, 3, requires_grad=True), torch.randn(40, 3)
    found = nk.Index(y).search(x, 2), nk.knn(x, 2, y)
    assert_same(*(torch.autograd.grad(distances.sum(), x) for distances, _ in found))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: nk.Index(y[0]), r"reference must have shape \[N, D\]"),
        (lambda y: nk.Index(y[:0]), "reference must have 1 to"),
        (lambda y: nk.Index(y, "l1"), "metric must be"),
        (lambda y: nk.Index(y).search(y[0], 1), r"queries must have shape \[N, 2\], got \[2\]"),
        (lambda y: nk.Index(y).search(y, 6), "k must be from 1 to 5"),
        (lambda y: nk.Index(y).search(y, 1, exclude=[0, 1, 2, 3, 4]), "exclude must be 5 booleans"),
        (lambda y: nk.Index(y).within(y, math.nan), "radius must be a number"),
    ],
)
def test_a_mistake_names_its_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((5, 2)))
