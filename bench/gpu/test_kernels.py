"""The public ops beside their peers. Each table's title states the target for an H100."""

import importlib.util

import pytest
import torch

import ndsgd_kernels as nk

CALLS = 10  # in a row, so that launches overlap kernels as they do in training
CHUNK_PAIRS = 1 << 28


def repeated(run):
    def calls():
        for _ in range(CALLS):
            run()

    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize(
    ("batch", "width"), [(128, 10_000), (128, 10**6), (32, 4 * 10**6), (8, 10**8)]
)
def test_clip_accumulate(race, gpu, size, batch, width, dtype):
    grads = torch.randn(batch, size(width, 100), dtype=dtype, device=gpu)
    spare = torch.empty_like(grads)

    def eager():
        weights = 1 / torch.linalg.vector_norm(grads, dim=1, dtype=torch.float32).clamp(min=1)
        total = weights.to(dtype) @ grads
        return total.add_(torch.randn_like(total), alpha=0.01 * batch**0.5)

    def note(seconds):
        # A copy moves the input twice. So must we, and write the sum as well.
        return f"| {(1 + 0.5 / batch) * seconds['copy'] / seconds['ours']:.0%} of copy bandwidth"

    peers = {"eager": repeated(eager), "copy": repeated(lambda: spare.copy_(grads))}
    ours = repeated(lambda: nk.clip_accumulate(grads, 1.0, 0.01))
    table = f"GPU clip_accumulate, {CALLS} calls (targets: eager 2x, 85% of copy bandwidth)"
    race(table, ours, peers, budget=size(0.3, 0), hopeless=100, note=note)


def matmul_topk(x, reference, k):
    squares = reference.square().sum(1)
    return [
        torch.addmm(squares, chunk, reference.T, alpha=-2).topk(k, largest=False)
        for chunk in x.split(max(1, CHUNK_PAIRS // len(reference)))
    ]


def search_peers(x, reference, k):
    """In a self-search the peers find each row itself too, so they are asked for one more."""
    reference, k = (x, k + 1) if reference is None else (reference, k)
    peers = {"matmul+topk": lambda: matmul_topk(x, reference, k)}
    if x.is_cuda and importlib.util.find_spec("flashlib"):
        from flashlib import flash_knn

        peers["flashlib"] = lambda: flash_knn(x[None], reference[None], k)
    return peers


@pytest.mark.parametrize(
    ("rows", "references", "width", "k"),
    [
        (1280, None, 128, 20),
        (20_000, None, 64, 20),
        (10_000, None, 768, 20),
        (10_000, None, 128, 100),
        (100_000, None, 128, 20),
        (100_000, None, 3, 20),
        (10_000, None, 64, 512),
        (8, 10**6, 128, 20),
    ],
)
def test_knn(race, gpu, size, rows, references, width, k):
    x = torch.randn(size(rows, 600), width, device=gpu)
    reference = references and torch.randn(size(references, 600), width, device=gpu)
    table = "GPU knn (targets: matmul+topk 3x, flashlib above 1x)"
    race(table, lambda: nk.knn(x, k, reference), search_peers(x, reference, k), budget=size(0.3, 0))


def test_lid_of_20000_by_64(race, gpu, size):
    x = torch.randn(size(20_000, 100), 64, device=gpu)
    race(
        "GPU lid (target: 2 ms)", lambda: nk.lid(x), search_peers(x, None, 20), budget=size(0.5, 0)
    )
