import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import cdiv, launch
from ndsgd_kernels.backends.triton.matrices import matrices
from ndsgd_kernels.backends.triton.numerics import scaled_squares, widen
from ndsgd_kernels.backends.triton.table import DTYPES, as_pointer, find_row, tables
from ndsgd_kernels.backends.triton.tiles import TILES

WIDE = 4096  # columns from which a program takes a long piece of one sample


def sample_squared_norms(grads: list[Tensor]) -> Tensor:
    return pieces(grads, root=False).sum(0)


def pieces(grads: list[Tensor], root: bool) -> Tensor:
    """Float64 [pieces, B]: each piece's squared norm, or with `root` its norm."""
    batch, device = grads[0].shape[0], grads[0].device
    groups = matrices(grads)  # owns the copies that the rows point to
    launches, count = [], 0
    for (dtype, vector), group in groups.items():
        wide = max(width for _, _, width, *_ in group) >= WIDE
        tile = TILES["squares.wide" if wide else "squares.narrow"]
        rows, blocks = [], cdiv(batch, tile["ROWS"])
        for _, address, width, stride, _, _ in group:
            parts = cdiv(width, tile["COLUMNS"])
            rows.append((parts * blocks, address, width // vector, stride // vector, count))
            count += parts
        launches.append((rows, {"DTYPE": DTYPES[dtype], "VECTOR": vector, "ROOT": root, **tile}))
    out = torch.empty(count, batch, dtype=torch.float64, device=device)
    for rows, constants in launches:
        for programs, table in tables(rows):
            launch(_piece_squares, programs, device, table, out, batch, **constants)
    return out


@triton.jit(do_not_specialize=["batch"])
def _piece_squares(
    table,
    out,
    batch,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
    ROOT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program, address, width, stride, first_piece = find_row(table, tl.program_id(0))
    blocks = tl.cdiv(batch, ROWS)
    piece = (program // blocks).to(tl.int64)
    samples = (program % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = piece * COLUMNS + tl.arange(0, COLUMNS)
    grads = as_pointer(address, DTYPE, VECTOR > 1) + samples[:, None] * (stride * VECTOR)
    inside = (samples < batch)[:, None] & (columns < width * VECTOR)[None, :]
    total, unit = scaled_squares(widen(tl.load(grads + columns[None, :], inside, 0.0)))
    result = tl.sqrt(total) * unit if ROOT else total * unit * unit
    tl.store(out + (first_piece + piece) * batch + samples, result, samples < batch)
