"""The public clipping ops beside the best eager composition."""

import math
from functools import partial

import pytest
import torch

import ndsgd_kernels as nk

BOUND, SIGMA = 1.0, 0.01
SIZES = [(128, 10_000), (256, 30_000), (128, 100_000), (64, 1_000_000), (32, 4_000_000)]
LAYERS = [(32, 1, 3, 3), (32,), (64, 32, 3, 3), (64,), (128, 3136), (128,), (10, 128), (10,)]
CASES = {f"{samples}x{size}": (samples, [(size,)], torch.float32) for samples, size in SIZES} | {
    "128x100000-bfloat16": (128, [(100_000,)], torch.bfloat16),
    "64xCNN": (64, LAYERS, torch.float32),
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def grads(request):
    samples, shapes, dtype = request.param
    return [torch.rand(samples, *shape, dtype=dtype) for shape in shapes]


def eager_norms(grads):
    norms = [torch.linalg.vector_norm(grad.flatten(1), dim=1) for grad in grads]
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms), dim=0)


def eager_clip(grads):
    weights = (BOUND / eager_norms(grads)).clamp_(max=1)
    sums = [weights @ grad.flatten(1) for grad in grads]
    std = SIGMA * math.sqrt(len(weights))
    return [total.add_(torch.randn_like(total), alpha=std) for total in sums]


def throughput(grads):
    return lambda seconds: f"| {sum(g.nbytes for g in grads) / seconds['ours'] / 1e9:.0f} GB/s"


def test_clip_accumulate(race, grads):
    peers = {"eager": lambda: eager_clip(grads)}
    ours = partial(nk.clip_accumulate, grads, BOUND, SIGMA)
    race("clip_accumulate", ours, peers, budget=0.5, note=throughput(grads))


def test_per_sample_norms(race, grads):
    peers = {"eager": lambda: eager_norms(grads)}
    ours = partial(nk.per_sample_norms, grads)
    race("per_sample_norms", ours, peers, budget=0.3, note=throughput(grads))
