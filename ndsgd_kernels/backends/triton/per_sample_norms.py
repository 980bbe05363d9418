import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import cdiv, launch
from ndsgd_kernels.backends.triton.numerics import scaled_squares
from ndsgd_kernels.backends.triton.sample_squared_norms import pieces
from ndsgd_kernels.backends.triton.tiles import TILES


def per_sample_norms(grads: list[Tensor]) -> Tensor:
    return _combine(grads, None)


def clipping_weights(grads: list[Tensor], max_grad_norm: float) -> Tensor:
    """1 / max(1, norm / max_grad_norm) in float64."""
    return _combine(grads, max_grad_norm)


def _combine(grads: list[Tensor], bound: float | None) -> Tensor:
    norms, tile = pieces(grads, root=True), TILES["norms"]
    count, batch = norms.shape
    out = norms.new_empty(batch)
    arguments = norms, out, count, batch, bound or 0.0
    programs = cdiv(batch, tile["ROWS"])
    launch(_combine_norms, programs, out.device, *arguments, WEIGHTS=bound is not None, **tile)
    return out


@triton.jit(do_not_specialize=["count", "batch"])
def _combine_norms(
    norms,
    out,
    count,
    batch,
    bound: tl.float64,
    WEIGHTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    samples = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    norm = tl.zeros((ROWS,), tl.float64)
    # Column 0 carries the norm so far, so that no square is ever held unscaled.
    column = tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    for start in range(0, count, COLUMNS - 1):
        piece = start + column - 1
        inside = (samples < batch)[:, None] & (column > 0) & (piece < count)
        parts = tl.load(norms + piece * batch + samples[:, None], inside, 0.0)
        total, unit = scaled_squares(tl.where(column == 0, norm[:, None], parts))
        norm = tl.sqrt(total) * unit
    if WEIGHTS:
        excess = norm / tl.full((), bound, tl.float64)
        norm = 1 / tl.where(excess < 1, 1, excess)
    tl.store(out + samples, norm, samples < batch)
