"""The search that `knn` and `lid` share, in chunks of queries that bound its scratch memory."""

import torch
from torch import Tensor

from ndsgd_kernels.backends.triton.candidates import capacity, find_candidates, groups
from ndsgd_kernels.backends.triton.launch import cdiv, round_up
from ndsgd_kernels.backends.triton.packing import centre_of, pack
from ndsgd_kernels.backends.triton.selection import Found, pool_size, select
from ndsgd_kernels.backends.triton.tiles import filter_tile
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.common.progress import report

MAX_K = 1024  # ranking a pool takes time in k²; past this the PyTorch search serves
MAX_FILTER_WIDTH = 1 << 16  # the error bound grows with the width until it rules nothing out
SCRATCH_BYTES = 128 << 20
LONG_CHUNK = 1 << 44  # multiplications, about a tenth of a second


def search(x: Tensor, reference: Tensor | None, k: int, estimate: bool) -> Found:
    (sets, rows, width), y = x.shape, x if reference is None else reference
    distances = x.new_empty(sets, rows, k, dtype=accumulator(x.dtype))
    indices = x.new_empty(sets, rows, k, dtype=torch.int64)
    found = Found(distances, indices, distances.new_empty(sets, rows) if estimate else None)

    wanted = k + (reference is None)  # the filter finds each row itself too
    filtered = y.shape[1] > capacity(wanted) and 0 < width <= MAX_FILTER_WIDTH
    query_bytes = (4 + distances.itemsize) * pool_size(k)
    query_bytes += 4 * (capacity(wanted) + groups(wanted, width)) if filtered else 0
    block = filter_tile(width)["ROWS"]
    step = round_up(cdiv(SCRATCH_BYTES, query_bytes), block)
    if not filtered and sets * rows <= step:
        select(x, y, 0 if reference is None else None, None, found)
        return found

    sets_at_once = max(1, step // round_up(rows, block))
    for start in range(0, sets, sets_at_once):
        some = slice(start, start + sets_at_once)
        if filtered:
            centre = centre_of(y[some])
            packed = pack(y[some], centre)
            packed_queries = packed if reference is None else pack(x[some], centre)
        for first in range(0, rows, step):
            report((start * rows + first) / (sets * rows))
            chunk = some, slice(first, first + step)
            queries, lists = x[chunk], None
            if filtered:
                lists = find_candidates(
                    packed_queries, packed, first, queries.shape[1], width, wanted
                )
            out = Found._make(None if result is None else result[chunk] for result in found)
            select(queries, y[some], first if reference is None else None, lists, out)
            if queries.numel() * y.shape[1] >= LONG_CHUNK:
                _catch_up(x.device)
    return found


def _catch_up(device: torch.device) -> None:
    """Keeps the host level with a long search, so that progress is true and Ctrl-C stops it."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream().synchronize()
