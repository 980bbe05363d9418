"""Arrays of any kind, the metrics, and sets of unequal size."""

import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ndsgd_kernels as nk
from tests.point_sets import POINT_SETS, assert_best

METRICS = ["euclidean", "cosine", "inner_product"]
ROWS = np.random.default_rng(0).integers(100, size=(30, 5))


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def record_field(array):
    records = np.zeros(len(array), [("row", "f4", array.shape[1]), ("tag", "u1")])
    records["row"] = array
    return records["row"]


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda a: a.astype("f2"), "f4"),
        (lambda a: a.astype("u1"), "f4"),
        (lambda a: a.astype("u2"), "f4"),
        (lambda a: a.astype("i4"), "f8"),
        (lambda a: a.astype("u8"), "f8"),
        (lambda a: a.astype(">f4"), "f4"),
        (lambda a: a.astype(object), "f8"),
        (lambda a: a.astype(np.longdouble), "f8"),
        (lambda a: a.tolist(), "f8"),
        (lambda a: np.asfortranarray(a, "f4"), "f4"),
        (lambda a: a[::-1].astype("f4")[::-1], "f4"),
        (lambda a: a.repeat(2, 1).astype("f8")[:, ::2], "f8"),
        (lambda a: read_only(a.astype("f4")), "f4"),
        (lambda a: unaligned(a.astype("f8")), "f8"),
        (record_field, "f4"),
        (lambda a: pytest.importorskip("pandas").DataFrame(a).astype({0: "f4", 1: "Int64"}), "f8"),
    ],
)
def test_any_array_gives_numpy_back(convert, dtype):
    x = convert(ROWS)
    expected = nk.knn(torch.tensor(ROWS.astype(dtype)), 4)
    with warnings.catch_warnings(action="error"):
        results = [nk.knn(x, 4), [t[:, 1:] for t in nk.knn(x, 5, x)]]
        results.append([t[:, 1:] for t in nk.Index(x).search(x, 5)])
    for result in results:
        for array, tensor in zip(result, expected, strict=True):
            np.testing.assert_array_equal(array, tensor.numpy(), strict=True)


def test_every_estimator_takes_arrays():
    tensor = torch.tensor(ROWS).double()
    for function in (nk.lid, nk.local_dimension, nk.intrinsic_dimension, nk.two_nn):
        result = function(ROWS)
        assert isinstance(result, np.ndarray | np.float64)
        assert np.array_equal(result, function(tensor))
    assert nk.pooled_dimension([1, math.nan, 3]) == 2


def test_integers_lose_nothing():
    assert nk.knn(torch.tensor([[0], [255]], dtype=torch.uint8), 1)[0].tolist() == [[255], [255]]
    assert nk.knn([[2**52], [2**52 + 1]], 1)[0].tolist() == [[1], [1]]
    assert nk.knn(np.eye(2, dtype=bool), 1, metric="cosine")[0].tolist() == [[1], [1]]


def test_a_masked_row_is_nobodys_neighbour():
    assert nk.knn(np.ma.masked_equal([[0], [1], [5]], 1), 1)[1].tolist() == [[2], [-1], [0]]


@pytest.mark.parametrize("metric", METRICS)
def test_two_dtypes_are_searched_in_the_wider(device, metric):
    wide = torch.randn(40, 6, dtype=torch.float64, device=device)
    narrow = torch.randn(50, 6, device=device).half().requires_grad_()
    for x, y in ((wide[:2], narrow), (wide, narrow), (narrow, wide)):
        found, expected = (
            nk.knn(a, 3, b, metric=metric) for a, b in [(x, y), (x.double(), y.double())]
        )
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(d.sum(), narrow) for d, _ in (found, expected))
        )


@pytest.mark.parametrize("metric", METRICS[1:])
def test_metrics_are_exact_on_hostile_data(device, metric, request):
    # The interpreter is slow, and Triton's search has seen the other kinds as Euclidean rows.
    few = "triton" in request.node.name and metric == "cosine" and device.type == "cpu"
    for kind in ["lattice", "non-finite", "every scale"] if few else POINT_SETS:
        x = POINT_SETS[kind](45, 9).to(device)
        x[2] = 0
        assert_best(nk.knn(x, 4, metric=metric), x, None, metric)
        assert_best(nk.knn(x[:3], 4, x[3:], metric=metric), x[:3], x[3:], metric)


def test_inner_products_come_largest_first(device):
    y = torch.tensor([[1.0, 0], [-2, 0], [3, 0], [math.nan, 0], [1, 5]], device=device)
    products, indices = nk.knn(y[:1], 5, y, metric="inner_product")
    assert products.tolist() == [[3, 1, 1, -2, -math.inf]]
    assert indices.tolist() == [[2, 0, 4, 1, -1]]


@pytest.mark.parametrize("metric", METRICS[1:])
@pytest.mark.parametrize("spread", [1, 1e-4], ids=["wide", "narrow"])
def test_gradients_of_the_metrics(device, metric, spread):
    points = (0.3 + spread * torch.randn(30, 37, device=device)).requires_grad_()
    wide = points.detach().double().requires_grad_()
    rows = torch.nn.functional.normalize(wide) if metric == "cosine" else wide
    for split in (None, 8):
        reference = split and points[split:]
        values, indices = nk.knn(points[:split], 4, reference, metric=metric)
        grad = torch.randn_like(values) * (-1 if metric == "cosine" else 1)
        products = (rows[:split, None] * rows[split:][indices]).sum(-1)
        truth = 1 - products if metric == "cosine" else products
        (expected,) = torch.autograd.grad(truth, wide, grad.double(), retain_graph=True)
        (found,) = torch.autograd.grad(values, points, grad)
        torch.testing.assert_close(
            found.double(), expected, rtol=0, atol=1e-5 * expected.abs().max().item()
        )


def test_inner_products_under_torch_func_and_twice():
    x = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    for metric in METRICS[1:]:

        def run(x, metric=metric):
            return nk.knn(x, 2, metric=metric, batch=[0, 1, 0, 0, 1, 1])[0]

        assert torch.autograd.gradgradcheck(run, x, fast_mode=True)
        torch.testing.assert_close(
            torch.func.jacfwd(run)(x), torch.autograd.functional.jacobian(run, x)
        )


def test_each_row_can_be_its_own_first_neighbour(device):
    x = torch.tensor([[1.0], [1], [math.nan], [4]], device=device)
    distances, indices = nk.knn(x, 3, include_self=True)
    assert indices.tolist() == [[0, 1, 3], [1, 0, 3], [-1, -1, -1], [3, 0, 1]]
    assert distances[[0, 3]].tolist() == [[0, 0, 3], [0, 3, 3]]
    assert nk.knn(x, 1, include_self=True)[1].tolist() == [[0], [1], [-1], [3]]
    assert nk.knn(x, 1, include_self=True, metric="inner_product")[1].tolist() == [
        [3],
        [3],
        [-1],
        [3],
    ]


def set_by_set(x, k, reference, metric, batch, reference_batch):
    y, y_batch = (x, batch) if reference is None else (reference, reference_batch)
    distances = x.new_full((len(x), k), -math.inf if metric == "inner_product" else math.inf)
    indices = torch.full((len(x), k), -1)
    for name in batch.unique():
        rows, points = (batch == name).nonzero()[:, 0], (y_batch == name).nonzero()[:, 0]
        if (some := min(k, len(points) - (reference is None))) > 0:
            others = None if reference is None else y[points]
            near, local = nk.knn(x[rows], some, others, metric=metric)
            distances[rows, :some], indices[rows, :some] = near, points[local]
    return distances, indices


@settings(max_examples=6)
@given(st.integers(0, 2**16), st.sampled_from(METRICS), st.booleans(), st.booleans())
def test_sets_of_unequal_size_are_searched_alone(device, seed, metric, own, in_order):
    torch.manual_seed(seed)
    x, y = (torch.randn(n, 3, requires_grad=True) for n in (50, 70))
    ids = [(4 * torch.rand(n) ** 3).long() * 7 - 7 for n in (50, 70)]
    ids[0][0] = 99  # a set of one query and no points
    batch, y_batch = (t.sort().values for t in ids) if in_order else ids
    reference, y_batch = (None, None) if own else (y, y_batch)
    with nk.backend("reference"):
        expected = set_by_set(x, 4, reference, metric, batch, y_batch)
        by_formula = torch.autograd.grad(
            expected[0].nan_to_num(0, 0, 0).sum(), (x, y), allow_unused=True
        )
    there = None if own else y.to(device)
    found = nk.knn(x.to(device), 4, there, metric=metric, batch=batch, reference_batch=y_batch)
    torch.testing.assert_close(found, expected, check_device=False)
    gradients = torch.autograd.grad(found[0].sum(), (x, y), allow_unused=True)
    torch.testing.assert_close(gradients, by_formula, rtol=1e-4, atol=1e-4)


def test_lid_of_unequal_sets(device):
    x = torch.randn(34, 4, device=device, requires_grad=True)
    together = nk.lid(x, 3, batch=[0] * 3 + [1] * 22 + [2] * 9)
    apart = torch.cat([nk.lid(part, 3) for part in x[3:].split(22)])
    assert together[:3].isnan().all()
    torch.testing.assert_close(together[3:], apart)
    gradients = (torch.autograd.grad(t.nansum(), x)[0] for t in (together, apart))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_unequal_sets_compile():
    x, batch = torch.randn(9, 2, requires_grad=True), torch.arange(9) % 2

    def loss(x, batch):
        return nk.knn(x, 2, batch=batch, include_self=True)[0].sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(x, batch), x) for f in (loss, compiled)))
