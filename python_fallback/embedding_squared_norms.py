import torch
from torch import Tensor


def embedding_squared_norms(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    return touched_rows(ids, g.double(), padding_idx).square().sum((1, 2))


def touched_rows(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    """[B, T, D]: the rows of each sample's gradient that its ids touch, among rows of zeros."""
    # Positions that share an id share a row of the gradient: the row of the first in sorted order.
    ids = ids.contiguous()
    row = torch.searchsorted(ids.sort(1).values, ids)
    if padding_idx != -1:
        g = g.masked_fill((ids == padding_idx)[..., None], 0)
    return g.new_zeros(g.shape).scatter_add_(1, row[..., None].expand_as(g), g)
