"""`embedding_squared_norms(ids, g, padding_idx)`: each sample's squared norm of a table's gradient.

ids is [B, T] and g [B, T, D]. Positions that hold `padding_idx` do not count; -1 means none do.
"""

import torch
from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.results import empty_squared_norms
from ndsgd_kernels.ops.library import check_floats, check_same_device, define_direct


def _check(ids: Tensor, g: Tensor) -> None:
    check_floats("g", g)
    check_same_device("ids", ids, "g", g)
    if ids.dtype != torch.int64:
        raise TypeError(f"ids must be int64, got {ids.dtype}")
    if g.ndim != 3 or ids.shape != g.shape[:2]:
        shapes = f"{list(ids.shape)} and {list(g.shape)}"
        raise ValueError(f"ids and g must be [B, T] and [B, T, D], got {shapes}")


def _run(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    _check(ids, g)
    return backends.kernels("embedding_squared_norms", g.device).embedding_squared_norms(
        ids, g, padding_idx
    )


def _fake(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    _check(ids, g)
    return empty_squared_norms(g)


embedding_squared_norms = define_direct(
    "embedding_squared_norms(Tensor ids, Tensor g, int padding_idx) -> Tensor", _run, _fake
)
