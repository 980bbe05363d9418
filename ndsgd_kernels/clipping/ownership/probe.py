"""Finds the layouts of an unfamiliar op's inputs by watching where NaNs go.

Each sample is poisoned in its own half of the rounds. No such set contains another, so the rounds
in which an element is hit name one sample, or show that several reach it.
"""

import functools
import itertools
import math

import torch
from torch import Tensor

from ndsgd_kernels.clipping.graph import Vertex
from ndsgd_kernels.clipping.ownership.layout import NOBODY, Layout, from_owners

_SEVERAL = -2


@functools.lru_cache(maxsize=8)
def _codes(batch: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The gradient of each sample in each round, and the owner that each set of rounds names."""
    rounds = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= batch)
    subsets = itertools.islice(itertools.combinations(range(rounds), rounds // 2), batch)
    codes = torch.tensor([sum(1 << bit for bit in subset) for subset in subsets])
    owners = torch.full((1 << rounds,), _SEVERAL, dtype=torch.int32)
    owners[0] = NOBODY
    owners[codes] = torch.arange(batch, dtype=torch.int32)
    poisoned = (codes >> torch.arange(rounds)[:, None] & 1).bool()
    return torch.where(poisoned, math.nan, 0.0).to(device), owners.to(device)


def probe(
    vertex: Vertex, layouts: dict[int, Layout], wanted: list[int], batch: int
) -> dict[int, Layout | None]:
    """The layout of each wanted input: None where samples mix, left out if no gradient comes."""
    outputs = vertex.node._input_metadata
    poison, owners = _codes(batch, outputs[next(iter(layouts))].device)
    hits: dict[int, Tensor] = {}
    for bit, values in enumerate(poison):
        grads: list[Tensor | None] = [None] * len(outputs)
        for nr, layout in layouts.items():
            shape = vertex.shapes[nr]
            spread = layout.spread(values.to(outputs[nr].dtype), shape)
            grads[nr] = spread.expand(shape).contiguous()
        results = vertex.run(grads)
        for index in wanted:
            if (grad := results[index]) is not None:
                if index not in hits:
                    hits[index] = torch.zeros_like(grad, dtype=torch.int32)
                hits[index].add_(grad != 0, alpha=1 << bit)
    found = {index: owners.to(hit.device)[hit] for index, hit in hits.items() if hit.numel()}
    return {
        index: None if each.min() == _SEVERAL else from_owners(each)
        for index, each in found.items()
    }
