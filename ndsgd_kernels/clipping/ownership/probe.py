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


def _run(vertex: Vertex, layouts: dict[int, Layout], values: Tensor) -> list[Tensor | None]:
    """The op's backward on gradients that hold one value for each sample."""
    grads: list[Tensor | None] = [None] * len(vertex.shapes)
    for nr, layout in layouts.items():
        shape, dtype = vertex.shapes[nr], vertex.node._input_metadata[nr].dtype
        grads[nr] = layout.spread(values.to(dtype), shape).expand(shape).contiguous()
    return vertex.run(grads)


def probe(
    vertex: Vertex, layouts: dict[int, Layout], wanted: list[int], batch: int
) -> dict[int, Layout | None]:
    """The layout of each wanted input: None where samples mix, left out if no gradient comes."""
    poison, owners = _codes(batch, vertex.node._input_metadata[next(iter(layouts))].device)
    hits: dict[int, Tensor] = {}
    for bit, values in enumerate(poison):
        results = _run(vertex, layouts, values)
        for index in wanted:
            if (grad := results[index]) is not None:
                if index not in hits:
                    hits[index] = torch.zeros_like(grad, dtype=torch.int32)
                hits[index].add_(grad != 0, alpha=1 << bit)
    found = {index: owners.to(hit.device)[hit] for index, hit in hits.items() if hit.numel()}
    if vertex.is_python:  # it may remove NaNs, and still pass a gradient on
        results = _run(vertex, layouts, torch.linspace(1, 2, batch, device=poison.device))
        for index, each in found.items():
            each.masked_fill_((each == NOBODY) & (results[index] != 0), _SEVERAL)
    return {
        index: None if each.min() == _SEVERAL else from_owners(each)
        for index, each in found.items()
    }
