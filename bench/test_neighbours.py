"""`knn`, `lid` and `Index` beside faiss, scikit-learn, its Intel extension, pykdtree and cdist.

Real data needs NDSGD_DATA: a folder with MNIST in torchvision's layout, and with
cifar10n-worst-dinov2.npz, whose `x_train` and `x_test` are DINOv2's embeddings of CIFAR-10.
"""

import functools
import importlib.util
import math
import os
import subprocess
import sys
import timeit
from pathlib import Path

import faiss
import numpy as np
import pytest
import torch
from pykdtree.kdtree import KDTree
from sklearn.neighbors import NearestNeighbors
from torch import nn

import ndsgd_kernels as nk
from ndsgd_kernels.backends import cpu
from tests.point_sets import POINT_SETS

SELF = [
    "128x128 k20",
    "1280x128 k20",
    "10000x16 k20",
    "10000x128 k20",
    "10000x768 k20",
    "10000x128 k100",
    "30000x64 k20",
    "10000x784 k20 pixels",
    "10000x128 k20 features",
    "20000x384 k20 embeddings",
]
OTHER = ["10x128x256 k20", "10000x3 k20", "100000x3 k20", "10000x128 k512", "1280x784 k20 pixels"]
SEPARATE = [
    "1280 in 1280x128 k20",
    "10000 in 10000x16 k20",
    "10000 in 10000x128 k20",
    "1000 in 100000x64 k20",
    "2000 in 20000x784 k20 pixels",
    "5000 in 20000x128 k20 features",
    "2000 in 50000x384 k20 embeddings",
    "8 in 1000000x128 k20",
]
FEW = [
    f"{n} in {rows}" for rows in ("200000x384 k10", "59000x384 k10 embeddings") for n in (1, 4, 16)
]
SMALL = [
    "1 in 3000x3 k10",
    "1 in 3000x16 k10",
    "1 in 3000x128 k10",
    "1 in 3000x768 k10",
    "10 in 3000x128 k10",
    "1 in 100000x3 k10",
]
METRICS = ["euclidean", "cosine", "inner_product"]


def data_folder():
    if "NDSGD_DATA" not in os.environ:
        pytest.skip("NDSGD_DATA is not set")
    return Path(os.environ["NDSGD_DATA"])


@functools.cache
def real(source):
    if source != "embeddings":
        return mnist()[source]
    arrays = np.load(data_folder() / "cifar10n-worst-dinov2.npz")
    return torch.from_numpy(np.concatenate([arrays["x_train"], arrays["x_test"]])).float()


@functools.cache
def mnist():
    from torchvision.datasets import MNIST

    data = MNIST(data_folder())
    pixels = data.data.flatten(1) / 255
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
    model = nn.Sequential(body, nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in zip(pixels.split(128), data.targets.split(128), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return {"pixels": pixels, "features": body(pixels).detach()}


def load(case):
    """The queries, the reference (None for a self-search) and k."""
    queries, _, points = case.rpartition(" in ")
    shape, k, *source = points.split()
    *sets, rows, width = map(int, shape.split("x"))
    total = rows + int(queries or 0)
    torch.manual_seed(0)
    data = real(source[0])[:total].clone() if source else torch.randn(*sets, total, width)
    return (data[rows:], data[:rows], int(k[1:])) if queries else (data, None, int(k[1:]))


@functools.cache
def sgemm_rate():
    """FLOP/s of the faster of numpy's and torch's float32 matrix products."""
    a = torch.randn(2048, 2048)
    times = (min(timeit.repeat(lambda m=m: m @ m, number=1, repeat=4)) for m in (a, a.numpy()))
    return 2 * 2048**3 / min(times)


def cdist_topk(x, y, k, rows=512, **options):
    return [torch.cdist(q, y, **options).topk(k, largest=False) for q in x.split(rows, -2)]


def faiss_index(rows, metric, panorama=False):
    """A function of the queries and k. Panorama needs rows that PCA has rotated."""
    width, is_product = rows.shape[1], metric == "inner_product"

    def prepare(x):
        return x / np.linalg.norm(x, axis=1, keepdims=True) if metric == "cosine" else x

    rows = prepare(rows)
    if not panorama:
        index = faiss.IndexFlatL2(width) if metric == "euclidean" else faiss.IndexFlatIP(width)
        index.add(rows)
        return lambda x, k: index.search(prepare(x), k)
    centre = np.float32(0) if is_product else rows.mean(0)
    sample = torch.from_numpy(rows[:: max(1, len(rows) // 4000)] - centre)
    rotation = torch.linalg.eigh(sample.T @ sample).eigenvectors.flip(1)
    index = (faiss.IndexFlatIPPanorama if is_product else faiss.IndexFlatL2Panorama)(width, 8, 512)

    def rotate(x):  # in torch: NumPy's threads would spin on through the next contender's turn
        return (torch.from_numpy(x - centre) @ rotation).numpy()

    index.add(rotate(rows))
    return lambda x, k: index.search(rotate(prepare(x)), k)


def peers(x, reference, k, is_real):
    """None of them pays for dropping a row's match with itself, or for exactness. Like `knn`, each
    builds what it needs within the time."""
    y, k = (x, k + 1) if reference is None else (reference, k)
    sets = list(zip(*(t.reshape(-1, *t.shape[-2:]).numpy() for t in (x, y)), strict=True))
    kinds = {"sklearn": NearestNeighbors}
    if importlib.util.find_spec("sklearnex"):  # which exists for x86 only
        kinds["intelex"] = importlib.import_module("sklearnex.neighbors").NearestNeighbors

    def fit_and_search(kind):
        model = kind(n_neighbors=k, n_jobs=torch.get_num_threads())
        return [model.fit(b).kneighbors(a) for a, b in sets]

    contenders = {name: functools.partial(fit_and_search, kind) for name, kind in kinds.items()}
    if x.shape[-1] <= 8:
        contenders["pykdtree"] = lambda: [KDTree(b).query(a, k) for a, b in sets]
    if x.shape[-2] < 100_000:  # beyond that, only a tree is in the race
        contenders["faiss"] = lambda: [faiss.knn(a, b, k) for a, b in sets]
        contenders["cdist"] = lambda: cdist_topk(x, y, k)
    if is_real:
        contenders["Panorama"] = lambda: [faiss_index(b, "euclidean", True)(a, k) for a, b in sets]
    return contenders


def race_search(race, table, case, op=nk.knn):
    x, reference, k = load(case)
    flops = 2 * x.numel() * (x if reference is None else reference).shape[-2]
    rate = sgemm_rate()
    race(
        table,
        lambda: op(x, k, reference, batched=True),
        peers(x, reference, k, is_real=case[-1].isalpha()),
        budget=0.6,
        hopeless=1.2 if flops > 1e9 else 4.0,
        note=lambda t: f"{flops / t['ours'] / rate:.0%} of sgemm's {rate / 1e9:.0f} GFLOP/s",
    )


@pytest.mark.parametrize("case", SELF)
def test_self_search(race, case):
    race_search(race, "knn, self-search", case)


@pytest.mark.parametrize("case", OTHER)
def test_other_shapes(race, case):
    race_search(race, "knn, other shapes", case)


@pytest.mark.parametrize("case", SEPARATE)
def test_separate_reference(race, case):
    race_search(race, "knn, separate reference", case)


@functools.lru_cache(1)
def indexes(case, metric):
    x, reference, k = load(f"16 in {case}")
    rows = reference.numpy()
    theirs = {"faiss": faiss_index(rows, metric)}
    if case[-1].isalpha():
        theirs["Panorama"] = faiss_index(rows, metric, panorama=True)
    return x.numpy(), rows, k, nk.Index(rows, metric), theirs


@pytest.mark.parametrize("interface", ["knn", "Index"])
@pytest.mark.parametrize("case", FEW + SMALL)
@pytest.mark.parametrize("metric", METRICS)
def test_against_a_built_index(race, metric, case, interface):
    queries, _, points = case.partition(" in ")
    x, rows, k, index, theirs = indexes(points, metric)
    x = x[: int(queries)]
    ours = functools.partial(index.search, x, k)
    if interface == "knn":
        ours = functools.partial(nk.knn, x, k, rows, metric=metric)
    contenders = {name: functools.partial(search, x, k) for name, search in theirs.items()}
    if interface == "Index" and metric == "euclidean" and rows.shape[1] <= 8:
        contenders["pykdtree"] = functools.partial(KDTree(rows).query, x, k)
    table = f"{interface}, {'few queries' if case in FEW else 'small searches'}"
    race(table, ours, contenders, budget=0.15)


@pytest.mark.parametrize("metric", METRICS[1:])
@pytest.mark.parametrize("case", [SELF[0], SELF[3], SEPARATE[3]])
def test_metrics_beside_euclidean(race, case, metric):
    x, reference, k = load(case)
    search = functools.partial(nk.knn, x, k, reference)
    race("knn, other metrics", lambda: search(metric=metric), {"euclidean": search}, budget=0.3)


TIES = {
    "binary": lambda n, d: torch.randint(2, (n, d)).float(),
    "one-hot": lambda n, d: torch.eye(d)[torch.randint(d, (n,))],
    "all equal": POINT_SETS["all equal"],
    "30 copies": lambda n, d: torch.randn(n // 30 + 1, d).repeat_interleave(30, 0)[:n],
}


@pytest.mark.parametrize("kind", TIES)
@pytest.mark.parametrize("shape", ["128x128", "2000x512", "10000x16", "200000x3"])
def test_ties_beside_gaussian_rows(race, shape, kind):
    gaussian, _, k = load(f"{shape} k20")
    tied = TIES[kind](*gaussian.shape)
    race(
        "knn, ties", lambda: nk.knn(tied, k), {"gaussian": lambda: nk.knn(gaussian, k)}, budget=0.2
    )


@pytest.mark.skipif("avx2" not in cpu.targets()[1:], reason="AVX2 is not a second choice here")
@pytest.mark.parametrize("case", [*SELF[:4], OTHER[0], SEPARATE[2], SEPARATE[-1]])
def test_avx2_build(race, case):
    with cpu.target("avx2"):
        race_search(race, "knn, held to AVX2 while the peers are not", case)


@pytest.mark.parametrize("case", ["10x128x256 k20", "10000x128 k20"])
def test_lid(race, case):
    race_search(race, "lid", case, nk.lid)


@pytest.mark.parametrize("case", ["128x128 k20", "10x128x256 k20", "1280x128 k20", "10000x128 k20"])
def test_lid_with_backward(race, case):
    x, _, k = load(case)
    x.requires_grad_()

    def autograd():
        r = torch.cat([found.values for found in cdist_topk(x, x, k + 1)], -2)[..., 1:]
        torch.autograd.grad((-k / (r / r[..., -1:]).log().sum(-1)).sum(), x)

    race(
        "lid, forward and backward",
        lambda: torch.autograd.grad(nk.lid(x, k, batched=True).sum(), x),
        {"autograd": autograd},
        budget=0.6,
    )


@pytest.mark.parametrize(
    "kind", ["offset", "far clusters", "huge feature", "huge row", "last bits", "all equal"]
)
@pytest.mark.parametrize("width", [8, 128])
def test_hostile_data(race, kind, width):
    torch.manual_seed(0)
    x = POINT_SETS[kind](3000, width)
    direct = functools.partial(cdist_topk, x, x, 21, compute_mode="donot_use_mm_for_euclid_dist")
    race("knn, hostile data", lambda: nk.knn(x, 20), {"direct search": direct}, budget=0.3)


PEAK_MEMORY = """
import re, torch, ndsgd_kernels as nk
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
nk.lid(torch.randn(3000, 128, requires_grad=True)).sum().backward()
x = torch.randn(200_000, 128, requires_grad=True)
before = peak()
loss = nk.lid(x, 20).sum()
forward = peak()
loss.backward()
print(forward - before, peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory(capsys):
    forward, both = map(float, subprocess.check_output([sys.executable, "-c", PEAK_MEMORY]).split())
    copy, pairs = (math.prod(shape) / 2**20 for shape in [(200_000, 128, 4), (200_000, 20)])
    with capsys.disabled():
        print(f"\nlid at 200000x128 k20, in MiB beyond the input's {copy:.0f}:")
        print(f"forward {forward:.0f} (results {12 * pairs:.0f}), with backward {both:.0f}")
    assert both < copy + 64 * pairs
