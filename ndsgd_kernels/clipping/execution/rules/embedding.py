"""Rows looked up in a table: Embedding, `table[ids]`, and EmbeddingBag's sums and means."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ndsgd_kernels.clipping._torch import nodes, saved
from ndsgd_kernels.clipping._torch.nodes import NESTED, Node
from ndsgd_kernels.clipping.analysis.axes import index_ranks, is_mask
from ndsgd_kernels.clipping.analysis.graph import Vertex
from ndsgd_kernels.clipping.analysis.use import ParameterUse, Segments
from ndsgd_kernels.clipping.execution.sample_grads import Grads, SampleGrads
from ndsgd_kernels.common.precision import widest
from ndsgd_kernels.common.scaled_products import scale_samples
from ndsgd_kernels.ops.embedding_squared_norms import embedding_squared_norms
from ndsgd_kernels.ops.sample_squared_norms import sample_squared_norms

KINDS = ("Embedding", "EmbeddingBag", "Index", "IndexSelect")
_MEAN, _MAX = 1, 2  # EmbeddingBag's modes


@dataclass(slots=True)
class Lookup:
    ids: Tensor  # [B, T]
    grad: Tensor  # [B, T, D]
    table_rows: int
    padding_idx: int
    sparse: bool

    def unpadded_grad(self) -> Tensor:
        return self.grad.masked_fill((self.ids == self.padding_idx)[..., None], 0)

    def dense(self, samples: slice) -> Tensor:
        grad = self.unpadded_grad()[samples]
        table = grad.new_zeros(len(grad), self.table_rows, grad.shape[2])
        return table.scatter_add_(1, self.ids[samples, :, None].expand_as(grad), grad)

    def squared_norms(self) -> Tensor:
        return embedding_squared_norms(self.ids, self.grad, self.padding_idx)

    def weighted(self, weights: Tensor) -> Tensor:
        grad = scale_samples(self.grad, weights)
        return torch.ops.aten.embedding_backward.default(
            grad, self.ids, self.table_rows, self.padding_idx, False, self.sparse
        )

    def compact(self) -> SampleGrads:
        return self


@dataclass(slots=True)
class Bags:
    """One bag to a sample, so all its ids get the same gradient, each times its share."""

    ids: Tensor  # [N]
    shares: Tensor  # [N]
    bags: Tensor  # [N], the sample of each id
    grad: Tensor  # [B, D]
    table_rows: int
    sparse: bool

    def lookup(self) -> Lookup:
        ids, grad = map(Segments(self.bags, len(self.grad)).padded, (self.ids, self._per_id()))
        return Lookup(ids, grad, self.table_rows, -1, self.sparse)

    def dense(self, samples: slice) -> Tensor:
        return self.lookup().dense(samples)

    def squared_norms(self) -> Tensor:
        keys, order = (self.bags * self.table_rows + self.ids).sort()
        # The shares of an id that a bag repeats add up before they are squared.
        runs = keys.diff(prepend=keys[:1]).ne(0).cumsum(0)
        shares = self.shares[order].to(widest(keys.device))
        totals = torch.zeros_like(shares).index_add_(0, runs, shares)[runs]
        factors = shares.new_zeros(len(self.grad)).index_add_(0, self.bags[order], shares * totals)
        return factors.clamp(min=0) * sample_squared_norms([self.grad])

    def weighted(self, weights: Tensor) -> Tensor:
        grad = scale_samples(self.grad, weights)
        if self.sparse:
            arguments = self._per_id(grad), self.ids, self.table_rows, -1, False, True
            return torch.ops.aten.embedding_backward.default(*arguments)
        # Each row of the table is a bag of the samples that looked it up.
        ids, order = self.ids.sort()
        starts = torch.searchsorted(ids, torch.arange(self.table_rows, device=ids.device))
        shares = self.shares[order]
        return F.embedding_bag(
            self.bags[order], grad, starts, mode="sum", per_sample_weights=shares
        )

    def compact(self) -> SampleGrads:
        return self

    def _per_id(self, grad: Tensor | None = None) -> Tensor:
        return (self.grad if grad is None else grad)[self.bags] * self.shares[:, None]


def _takes_rows(node: Node) -> bool:
    return len(index_ranks(node)) == 1 and not is_mask(saved.peek(node, "indices")[0])


def accepts(use: ParameterUse) -> bool:
    op = use.op
    rows = 1 if use.shape == NESTED else len(use.shape) - len(op.input_shape(0)) + 1
    if use.inputs != [0] or use.last >= rows:
        return False
    if op.kind == "IndexSelect":
        return op.setting("dim") == 0
    if op.kind == "Index":
        return op.read(_takes_rows)
    takes_max = op.kind == "EmbeddingBag" and op.setting("mode") == _MAX
    return not (takes_max or op.setting("scale_grad_by_freq"))


def sample_grads(use: ParameterUse, grad: Tensor) -> Grads:
    rows, sparse = use.op.input_shape(0)[0], bool(use.setting("sparse"))
    ids, padding_idx = looked_up(use.op, use.saved, grad.device)
    if use.op.kind == "EmbeddingBag":
        bags = _bags(use, ids, grad, padding_idx, sparse)
        if use.has_a_row_each:
            return {0: bags}
        lookup = bags.lookup()
        ids, grad = lookup.ids, lookup.grad
    ids = use.by_sample(ids).reshape(use.batch, -1)
    grad = use.by_sample(grad).reshape(*ids.shape, math.prod(use.op.input_shape(0)[1:]))
    return {0: Lookup(ids, grad, rows, padding_idx, sparse)}


def looked_up(op: Vertex, read: Callable[[str], Any], device: torch.device) -> tuple[Tensor, int]:
    """The ids that the op looked up, and the one that stands for padding, or -1."""
    if op.kind == "Index":
        return read("indices")[0].to(device).long() % op.input_shape(0)[0], -1
    padding_idx = nodes.setting(op.node, "padding_idx")
    ids = read("index" if op.kind == "IndexSelect" else "indices").long()
    return ids, -1 if padding_idx is None else padding_idx


def _bags(use: ParameterUse, ids: Tensor, grad: Tensor, padding_idx: int, sparse: bool) -> Bags:
    offsets = use.saved("offsets").long()
    places = torch.arange(len(ids), device=ids.device)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    # With include_last_offset, ids may follow the last bag.
    shares = ((ids != padding_idx) & (bags < len(grad))).to(grad.dtype)
    bags = bags.clamp_(max=len(grad) - 1)
    if use.setting("mode") == _MEAN:
        counts = torch.zeros_like(offsets).index_add_(0, bags, shares.long())
        shares = shares / counts.clamp(min=1)[bags]
    if (weights := use.saved("per_sample_weights")) is not None:
        shares = shares * weights
    return Bags(ids, shares, bags, grad, use.op.input_shape(0)[0], sparse)
