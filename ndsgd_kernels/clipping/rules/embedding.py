"""Rows looked up in a table: Embedding, `table[ids]`, and EmbeddingBag's sums and means."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ndsgd_kernels.clipping.graph import signed
from ndsgd_kernels.clipping.rules.site import Grads, Site
from ndsgd_kernels.clipping.sample_grads import SampleGrads
from ndsgd_kernels.clipping.saved import is_checkpointed
from ndsgd_kernels.common.scaled_products import scale_samples
from ndsgd_kernels.ops.embedding_squared_norms import embedding_squared_norms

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

    def squares(self) -> Tensor:
        return embedding_squared_norms(self.ids, self.grad, self.padding_idx)

    def weighted(self, weights: Tensor) -> Tensor:
        grad = scale_samples(self.grad, weights)
        return torch.ops.aten.embedding_backward.default(
            grad, self.ids, self.table_rows, self.padding_idx, False, self.sparse
        )

    def compact(self) -> SampleGrads:
        return self


def accepts(site: Site) -> bool:
    vertex = site.vertex
    if site.inputs != [0] or site.axis > len(site.shape) - len(vertex.input_shape(0)):
        return False
    if vertex.kind == "IndexSelect":
        return vertex.setting("dim") == 0
    if vertex.kind == "Index":
        # A checkpoint gives out a list of saved tensors only once.
        ids: Sequence[Tensor] = () if is_checkpointed(vertex.node) else vertex.setting("indices")
        return len(ids) == 1 and ids[0].dtype in (torch.int32, torch.int64)
    takes_max = vertex.kind == "EmbeddingBag" and vertex.setting("mode") == _MAX
    return not (takes_max or vertex.setting("scale_grad_by_freq"))


def sample_grads(site: Site, grad: Tensor) -> Grads:
    vertex = site.vertex
    rows, *row_shape = vertex.input_shape(0)
    padding_idx = signed(getattr(vertex.node, "_saved_padding_idx", -1))
    if vertex.kind == "Index":
        ids = vertex.setting("indices")[0].to(grad.device).long() % rows
    else:
        ids = vertex.saved("index" if vertex.kind == "IndexSelect" else "indices").long()
    if vertex.kind == "EmbeddingBag":
        ids, grad = _unbag(site, ids, grad, padding_idx)
    ids = site.by_sample(ids).reshape(site.batch, -1)
    grad = site.by_sample(grad).reshape(*ids.shape, math.prod(row_shape))
    return {0: Lookup(ids, grad, rows, padding_idx, getattr(vertex.node, "_saved_sparse", False))}


def _unbag(site: Site, ids: Tensor, grad: Tensor, padding_idx: int) -> tuple[Tensor, Tensor]:
    """Each bag's ids and their gradients, [bags, longest] and [bags, longest, D]."""
    vertex = site.vertex
    offsets = vertex.saved("offsets").long()
    bounds = torch.cat([offsets, offsets.new_full([1], len(ids))])[: len(grad) + 1]
    lengths = bounds.diff()
    steps = torch.arange(int(lengths.max()), device=ids.device)
    places = (bounds[:-1, None] + steps).clamp(max=len(ids) - 1)
    shares = ((steps < lengths[:, None]) & (ids[places] != padding_idx)).to(grad.dtype)
    if vertex.setting("mode") == _MEAN:
        shares /= shares.sum(1, keepdim=True).clamp(min=1)
    if (weights := vertex.saved("per_sample_weights")) is not None:
        shares *= weights[places]
    return ids[places], shares[..., None] * grad[:, None]
