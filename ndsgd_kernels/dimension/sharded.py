"""`knn` and `lid` over a reference set that is sharded across the ranks of torch.distributed.

The shards stay where they are. Each rank's queries go to every rank, a chunk at a time, and the k
best of each shard come back to be merged.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ndsgd_kernels.ops import search
from ndsgd_kernels.ops.knn import knn, pull_back
from ndsgd_kernels.ops.library import FLOAT_DTYPES, check_same_device
from ndsgd_kernels.ops.lid import in_unit_distances
from ndsgd_kernels.ops.search import Metric
from ndsgd_kernels.reference.lid import hill

CHUNK_ELEMENTS = 1 << 22


def sharded_knn(
    x: Tensor,
    k: int,
    reference: Tensor | None = None,
    *,
    metric: Metric = "euclidean",
    group: "dist.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:
    """`knn` of this rank's queries `x`, [N, D], in every rank's `reference`, [M, D].

    Every rank of `group` must call it, and likewise its backward, which gives each rank the
    gradient of the sum of all the ranks' losses. N and M may differ between ranks, and may be 0.
    Indices count through the shards in rank order. Without `reference`, the shards are the ranks'
    `x`, and a row is not its own neighbour.
    """
    return _search(x, k, reference, metric, group, least=1)


def sharded_lid(
    x: Tensor,
    k: int = 20,
    reference: Tensor | None = None,
    *,
    metric: Metric = "euclidean",
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """`lid` on the search of `sharded_knn`: [N]."""
    return in_unit_distances(hill(_search(x, k, reference, metric, group, least=2)[0]), metric)


@dataclass(frozen=True)
class _Ranks:
    group: "dist.ProcessGroup | None"
    own: int
    queries: tuple[int, ...]
    points: tuple[int, ...]

    @property
    def first_point(self) -> int:
        return sum(self.points[: self.own])

    def chunks(self, width: int, k: int) -> Iterator[tuple[int, slice]]:
        """Every rank's queries in turn, as (rank, rows)."""
        step = max(1, CHUNK_ELEMENTS // (width + k * len(self.points)))
        for rank, count in enumerate(self.queries):
            for start in range(0, count, step):
                yield rank, slice(start, min(count, start + step))

    def share(self, tensor: Tensor, rank: int, rows: slice) -> Tensor:
        """Those rows of that rank's `tensor`."""
        chunk = tensor.new_empty(rows.stop - rows.start, *tensor.shape[1:])
        if rank == self.own:
            chunk.copy_(tensor[rows])
        dist.broadcast(chunk, group=self.group, group_src=rank)
        return chunk

    def collect(self, tensor: Tensor, rank: int) -> list[Tensor] | None:
        parts = [torch.empty_like(tensor) for _ in self.points] if rank == self.own else None
        dist.gather(tensor, parts, group=self.group, group_dst=rank)
        return parts


def _search(
    x: Tensor,
    k: int,
    reference: Tensor | None,
    metric: Metric,
    group: "dist.ProcessGroup | None",
    least: int,
) -> tuple[Tensor, Tensor]:
    ranks = _agree(x, k, reference, metric, group)
    if least > 1:
        search.check_is_distance(metric)
    most = sum(ranks.points) - (reference is None)
    if not least <= k <= most:
        raise ValueError(
            f"k must be from {least} to {most}, the rows that the shards offer, got {k}"
        )
    shard = x if reference is None else reference
    return _Search.apply(x, shard, k, metric, reference is None, ranks)


def _agree(
    x: Tensor, k: int, reference: Tensor | None, metric: Metric, group: "dist.ProcessGroup | None"
) -> _Ranks:
    """Check the arguments so that a mistake on one rank raises on all, and none is left waiting."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("a sharded search needs torch.distributed.init_process_group first")
    if (own := dist.get_rank(group)) < 0:
        raise ValueError("group must include this rank")
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    shard, mistake = x if reference is None else reference, None
    names = ["k", "the features", "the dtype", "metric", "whether there is a reference"]
    names += ["whether gradients are required"]
    try:
        search.check_arguments(x, k, reference, False, metric)
        check_same_device("reference", shard, "x", x)
        if shard.dtype != x.dtype:
            raise TypeError(f"reference is {shard.dtype}, but x is {x.dtype}")
        if shard.shape[1] != x.shape[1]:
            raise ValueError(f"reference has {shard.shape[1]} features, but x has {x.shape[1]}")
        tracked = torch.is_grad_enabled() and (x.requires_grad or shard.requires_grad)
        facts = [len(x), len(shard), int(k), x.shape[1], FLOAT_DTYPES.index(x.dtype)]
        facts += [search.METRICS.index(metric), reference is None, tracked]
    except (TypeError, ValueError) as error:
        mistake, facts = error, [-1] * (2 + len(names))
    mine = torch.tensor(facts, device=x.device)
    table = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(table, mine, group=group)
    if mistake:
        raise mistake
    queries, points, *settings = map(tuple, torch.stack(table, 1).tolist())
    if -1 in queries:
        raise ValueError(f"rank {queries.index(-1)} was given invalid arguments")
    for name, values in zip(names, settings, strict=True):
        if len(set(values)) > 1:
            raise ValueError(f"{name} must be the same on every rank")
    return _Ranks(group, own, queries, points)


def _at_least(shard: Tensor, rows: int) -> Tensor:
    """Pad a short shard with rows that are nobody's neighbour."""
    missing = rows - len(shard)
    return (
        torch.nn.functional.pad(shard, (0, 0, 0, missing), value=math.nan) if missing > 0 else shard
    )


class _Search(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shard: Tensor, k: int, metric: Metric, self_search: bool, ranks: _Ranks
    ) -> tuple[Tensor, Tensor]:
        wanted, first = k + self_search, ranks.first_point
        points = _at_least(shard, wanted)
        sign = -1 if metric == "inner_product" else 1
        distances, indices = search.empty_neighbours(x, k)
        for rank, rows in ranks.chunks(x.shape[1], wanted):
            near, local = knn(ranks.share(x, rank, rows), wanted, points, metric=metric)
            usable = (local >= 0) & (local < len(shard))
            if self_search and rank == ranks.own:
                usable &= local != torch.arange(rows.start, rows.stop, device=x.device)[:, None]
            offers = ranks.collect((sign * near).where(usable, math.nan), rank)
            names = ranks.collect((local + first).where(usable, -1), rank)
            if offers and names:
                # Shards come in the order of their indices, so a stable sort settles ties.
                best, order = (t[:, :k] for t in torch.cat(offers, 1).sort(stable=True))
                indices[rows] = torch.cat(names, 1).gather(1, order)
                missing = best.isnan() & ~near[:, :1].isnan()
                distances[rows] = sign * best.masked_fill(missing, math.inf)
        ctx.save_for_backward(x, shard, distances, indices)
        ctx.mark_non_differentiable(indices)
        ctx.ranks, ctx.metric = ranks, metric
        return distances, indices

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, shard, distances, indices = ctx.saved_tensors
        ranks, k, to_reference = ctx.ranks, indices.shape[1], ctx.needs_input_grad[1]
        points = _at_least(shard, k).to(grad.dtype)
        to_x = grad.new_zeros(x.shape)
        to_points = grad.new_zeros(points.shape if to_reference else 0)
        for rank, rows in ranks.chunks(x.shape[1], k):
            pull, queries, near, names = (
                ranks.share(t, rank, rows) for t in (grad, x, distances, indices)
            )
            local = names - ranks.first_point  # the kernels skip an index that is out of range
            found = near, local.where(local < len(shard), -1)
            to_queries, part = pull_back(
                pull, queries.to(grad.dtype), points, found, to_reference, ctx.metric
            )
            dist.reduce(to_queries, group=ranks.group, group_dst=rank)
            to_points += part
            if rank == ranks.own:
                to_x[rows] = to_queries
        return to_x, to_points[: len(shard)] if to_reference else None, None, None, None, None
