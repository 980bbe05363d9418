"""What `knn` and `lid` share as torch ops, and the company that they must work in."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ndsgd_kernels as nk

OPS = pytest.mark.parametrize(
    "op", [lambda *args, **options: nk.knn(*args, **options)[0], nk.lid], ids=["knn", "lid"]
)
X = torch.zeros(6, 3)


def points(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


@OPS
def test_gradcheck(device, op):
    x, y = points(6, 2, device=device), points(7, 2, device=device)
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(lambda x, y: op(x, 3).sum() + op(x, 3, y), (x, y), **options)


@OPS
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("reference", [None, (7, 3), (2, 7, 3)], ids=["self", "shared", "own"])
def test_first_and_second_derivatives(op, metric, reference):
    inputs = (points(2, 6, 3), reference and points(*reference))

    def run(x, y):
        return op(x, 3, y, batched=True, metric=metric)

    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["knn", "lid"])
@pytest.mark.parametrize(
    ("shape", "reference", "dtype"),
    [((7, 3), None, torch.float32), ((2, 5, 3), (6, 3), torch.bfloat16)],
)
def test_opcheck(name, shape, reference, dtype):
    arguments = points(*shape, dtype=dtype), reference and points(*reference, dtype=dtype), 3
    torch.library.opcheck(getattr(torch.ops.ndsgd, name).default, arguments)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(dynamic):
    def loss(x, y):
        distances, indices = nk.knn(x, 3, y, metric="cosine")
        return distances.sum() + indices.sum() + nk.lid(x, 4).mean() + nk.lid_regularizer(y, 3)

    compiled = torch.compile(loss, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows in (9, 12):
        inputs = points(rows, 5), points(rows + 2, 5)
        results = [
            (value, *torch.autograd.grad(value, inputs))
            for value in (loss(*inputs), compiled(*inputs))
        ]
        torch.testing.assert_close(*results)


@OPS
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.full((6, 3), "a")}, TypeError, "x must hold real numbers"),
        ({"x": [[1, 2], [3]]}, TypeError, "x must hold numbers"),
        ({"x": None}, TypeError, "x must hold numbers, got NoneType"),
        ({"x": X.cfloat()}, TypeError, "x must be float32"),
        ({"x": X.long() + 2**53 + 1}, ValueError, "which float64 would round"),
        ({"batched": torch.zeros(6).long()}, TypeError, "pass each row's set as batch="),
        ({"batch": X[:, 0]}, TypeError, "batch must hold integers"),
        ({"batch": [0, 1]}, ValueError, "batch must have one entry for each row"),
        ({"batch": [0] * 6, "reference": X}, ValueError, "reference_batch too"),
        ({"reference_batch": [0] * 6}, ValueError, "batch alone for a self-search"),
        ({"x": X.to_sparse()}, TypeError, "x must be a dense"),
        ({"x": X[0]}, ValueError, r"x must have shape \[N, D\]"),
        ({"x": X[None]}, ValueError, "batched=True"),
        ({"k": 0}, ValueError, "k must be at least"),
        ({"k": 6}, ValueError, "k must be at most 5"),
        ({"k": 2**70}, ValueError, "k is out of range"),
        ({"k": 2.0}, TypeError, "k must be an integer"),
        ({"k": True}, TypeError, "k must be an integer"),
        ({"k": 7, "reference": X}, ValueError, "k must be at most 6"),
        ({"reference": X[:0]}, ValueError, "k must be at most 0"),
        ({"reference": X[:, :2]}, ValueError, "reference must have the features of x"),
        ({"reference": X[None], "batched": True}, ValueError, "reference must have"),
        ({"reference": X.to("meta")}, ValueError, "reference is on meta"),
        ({"reference": X[:1].expand(2**31, 3)}, ValueError, "at most 2147482624 rows"),
        ({"metric": "manhattan"}, ValueError, "metric must be"),
        ({"progress": True}, TypeError, "progress must be a function"),
    ],
)
def test_a_mistake_names_its_argument(op, arguments, error, message):
    with pytest.raises(error, match=message):
        op(**{"x": X, "k": 2} | arguments)


def test_lid_needs_two_neighbours():
    with pytest.raises(ValueError, match="k must be at least 2"):
        nk.lid(X, 1)


def test_lid_needs_a_distance():
    with pytest.raises(ValueError, match="a dimension needs distances"):
        nk.lid(X, 2, metric="inner_product")


def test_k_may_be_a_numpy_integer():
    assert nk.knn(X, np.int64(2))[0].shape == (6, 2)


@pytest.mark.parametrize("position", [0, 3, 4, 5])
@pytest.mark.parametrize("damage", [lambda t: t[:2], lambda t: t.half(), lambda t: t.sum()])
def test_the_backward_op_checks_what_it_is_handed(position, damage):
    estimates, distances, indices = torch.ops.ndsgd.lid(X, None, 2)
    arguments = [estimates, X, None, estimates, distances, indices, False]
    arguments[position] = damage(arguments[position])
    with pytest.raises(ValueError, match="must be a dense"):
        torch.ops.ndsgd.lid_backward(*arguments)


@OPS
@pytest.mark.parametrize("reference", [None, (7, 3), (2, 7, 3)], ids=["self", "shared", "own"])
def test_torch_func_agrees_with_autograd(op, reference):
    x, y = points(2, 6, 3), points(*reference or (0,))
    x.data[0, 1] = x.data[0, 0]

    def run(x, y):
        return op(x, 3, y if reference else None, batched=True)

    expected = torch.autograd.functional.jacobian(run, (x, y))
    for jacobian in (torch.func.jacfwd, torch.func.jacrev):
        torch.testing.assert_close(jacobian(run, (0, 1))(x, y), expected)
    xs, ys = torch.stack([x, x.sin()]), torch.stack([y, y.cos()])
    for axes, inputs, second in [
        ((0, 0), (xs, ys), run(xs[1], ys[1])),
        ((1, None), (xs.movedim(0, 1), y), run(xs[1], y)),
        ((None, 0), (x, ys), run(x, ys[1])),
    ]:
        torch.testing.assert_close(torch.func.vmap(run, axes)(*inputs)[1], second)


@OPS
def test_results_may_be_modified_in_place(op):
    assert op(points(6, 3), 2).mul_(2).requires_grad


@OPS
def test_autocast_and_inference_mode_change_nothing(op):
    x = torch.randn(30, 4)
    with torch.autocast("cpu"), torch.inference_mode():
        result = op(x, 3)
    assert torch.equal(result, op(x, 3))


def test_several_threads_at_once():
    sets = list(torch.randn(12, 700, 70))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(nk.lid, sets))
    assert all(map(torch.equal, results, map(nk.lid, sets)))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_in_dataloader_workers(start):
    sets = list(torch.randn(3, 400, 30))
    expected = list(map(nk.lid, sets))  # the parent's threads are running before the fork
    loader = DataLoader(
        sets, None, num_workers=1, collate_fn=nk.lid, multiprocessing_context=start, timeout=120
    )
    assert all(torch.equal(*pair) for pair in zip(loader, expected, strict=True))


BESIDE_FAISS = """
import {}, torch
torch.set_num_threads(2), faiss.omp_set_num_threads(2), torch.manual_seed(0)
x = torch.randn(2000, 16)
for _ in range(3):
    theirs = torch.from_numpy(faiss.knn(x[:500].numpy(), x[500:].numpy(), 5)[0]).sqrt()
    torch.testing.assert_close(ndsgd_kernels.knn(x[:500], 5, x[500:])[0], theirs, rtol=1e-4, atol=0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere faiss and torch clash by themselves")
@pytest.mark.parametrize("imports", ["faiss, ndsgd_kernels", "ndsgd_kernels, faiss"])
def test_beside_faiss(imports):
    pytest.importorskip("faiss")
    subprocess.run([sys.executable, "-c", BESIDE_FAISS.format(imports)], check=True, timeout=120)
