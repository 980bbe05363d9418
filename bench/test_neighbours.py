"""`knn` and `lid` beside faiss, scikit-learn and chunked cdist + topk.

Real pixels and network features need NDSGD_DATA, a folder with MNIST in torchvision's layout.
"""

import functools
import math
import os
import subprocess
import sys
import timeit

import faiss
import pytest
import torch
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
]
OTHER = ["10x128x256 k20", "10000x3 k20", "100000x3 k20", "10000x128 k512", "1280x784 k20 pixels"]
SEPARATE = [
    "1280 in 1280x128 k20",
    "10000 in 10000x16 k20",
    "10000 in 10000x128 k20",
    "1000 in 100000x64 k20",
    "2000 in 20000x784 k20 pixels",
    "5000 in 20000x128 k20 features",
    "8 in 1000000x128 k20",
]


@functools.cache
def mnist():
    if "NDSGD_DATA" not in os.environ:
        pytest.skip("NDSGD_DATA is not set")
    from torchvision.datasets import MNIST

    data = MNIST(os.environ["NDSGD_DATA"])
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
    data = mnist()[source[0]][:total].clone() if source else torch.randn(*sets, total, width)
    return (data[rows:], data[:rows], int(k[1:])) if queries else (data, None, int(k[1:]))


@functools.cache
def sgemm_rate():
    """FLOP/s of the faster of numpy's and torch's float32 matrix products."""
    a = torch.randn(2048, 2048)
    times = (min(timeit.repeat(lambda m=m: m @ m, number=1, repeat=4)) for m in (a, a.numpy()))
    return 2 * 2048**3 / min(times)


def cdist_topk(x, y, k, rows=512, **options):
    return [torch.cdist(q, y, **options).topk(k, largest=False) for q in x.split(rows, -2)]


def peers(x, reference, k):
    """None of them pays for dropping a row's match with itself, or for exactness."""
    y, k = (x, k + 1) if reference is None else (reference, k)
    sets = list(zip(*(t.reshape(-1, *t.shape[-2:]).numpy() for t in (x, y)), strict=True))
    model = NearestNeighbors(n_neighbors=k, n_jobs=torch.get_num_threads())
    contenders = {"sklearn": lambda: [model.fit(b).kneighbors(a) for a, b in sets]}
    if x.shape[-2] < 100_000:  # beyond that, only a tree is in the race
        contenders["faiss"] = lambda: [faiss.knn(a, b, k) for a, b in sets]
        contenders["cdist"] = lambda: cdist_topk(x, y, k)
    return contenders


def race_search(race, table, case, op=nk.knn):
    x, reference, k = load(case)
    flops = 2 * x.numel() * (x if reference is None else reference).shape[-2]
    rate = sgemm_rate()
    race(
        table,
        lambda: op(x, k, reference, batched=True),
        peers(x, reference, k),
        budget=0.6,
        hopeless=1.5 if flops > 1e9 else 4.0,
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
