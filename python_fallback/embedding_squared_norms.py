import torch
from torch import Tensor


def embedding_squared_norms(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    # Positions that share an id share a row of the gradient: the row of the first in sorted order.
    ids = ids.contiguous()
    row = torch.searchsorted(ids.sort(1).values, ids)
    g = g.double()
    if padding_idx != -1:
        g = g.masked_fill((ids == padding_idx)[..., None], 0)
    rows = g.new_zeros(g.shape).scatter_add_(1, row[..., None].expand_as(g), g)
    return rows.square().sum((1, 2))
