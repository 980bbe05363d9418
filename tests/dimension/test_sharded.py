"""Three gloo ranks on loopback give what one process gives on the joined shards."""

import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist

import ndsgd_kernels as nk
from ndsgd_kernels.dimension import sharded
from tests.point_sets import POINT_SETS

RANKS = 3


def rows(sizes, rank):
    return slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))


def check_search(rank, kind, queries, points, metric="euclidean", group=None):
    torch.manual_seed(0)
    data = POINT_SETS[kind](sum(queries) + sum(points or [0]), 5)
    whole = data.split([sum(queries), sum(points)]) if points else (data,)
    slices = [rows(sizes, rank) for sizes in (queries, points) if sizes]
    whole = [t.clone().requires_grad_() for t in whole]
    own = [t[at].detach().requires_grad_() for t, at in zip(whole, slices, strict=True)]
    weights = torch.randn(sum(queries), 6)

    def run(knn, lid, inputs, weights, **options):
        x, reference = (*inputs, None)[:2]
        distances, indices = knn(x, 6, reference, metric=metric, **options)
        estimates = lid(
            x, 6, reference, metric=metric.replace("inner_product", "cosine"), **options
        )
        ((distances * weights).sum() + estimates.log().sum()).backward()
        return distances, indices, estimates

    expected = [t[slices[0]] for t in run(nk.knn, nk.lid, whole, weights)]
    found = run(nk.sharded_knn, nk.sharded_lid, own, weights[slices[0]], group=group)
    torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(found[2], expected[2], equal_nan=True)
    tolerance = 2**-6 if data.dtype == torch.bfloat16 else 1e-4
    for part, full, at in zip(own, whole, slices, strict=True):
        scale = tolerance * full.grad.abs().max().item()
        torch.testing.assert_close(part.grad, full.grad[at], rtol=0, atol=scale)


def check_mistakes(rank):
    x = torch.randn(4, 3)
    with pytest.raises(ValueError, match="k must be the same on every rank"):
        nk.sharded_knn(x, 2 + rank)
    with pytest.raises(ValueError, match="the features must be the same"):
        nk.sharded_knn(x[:, rank:], 2)
    with pytest.raises(ValueError, match="k must be from 1 to 11"):
        nk.sharded_knn(x, 12)
    with pytest.raises(ValueError, match="x must have shape" if rank == 1 else "rank 1 was given"):
        nk.sharded_knn(x[0] if rank == 1 else x, 2)
    with pytest.raises((TypeError, ValueError), match="x must be" if rank == 2 else "rank 2 was"):
        nk.sharded_knn(x.long() if rank == 2 else x, 2)
    with pytest.raises(ValueError, match="whether gradients are required"):
        nk.sharded_lid(x.requires_grad_(rank == 0), 2)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, RANKS, rank)
    check_mistakes(rank)
    sharded.CHUNK_ELEMENTS = 300
    for kind in ["gaussian", "lattice", "duplicates", "non-finite", "bfloat16"]:
        check_search(rank, kind, [25, 3, 14], None)
        check_search(rank, kind, [0, 15, 4], [30, 0, 4])
    check_search(rank, "all equal", [9, 0, 9], None)
    check_search(rank, "non-finite", [3, 3, 1], None)
    check_search(rank, "gaussian", [5, 6, 7], [9, 2, 9], "cosine")
    check_search(rank, "lattice", [5, 2, 7], None, "inner_product")
    pair = dist.new_group([1, 2])
    if rank:
        check_search(rank - 1, "lattice", [8, 11], None, group=pair)
    dist.barrier()
    dist.destroy_process_group()


def test_ranks_agree_with_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, [(tmp_path / "store").as_uri()], RANKS)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        nk.sharded_knn(torch.randn(4, 2), 2)
