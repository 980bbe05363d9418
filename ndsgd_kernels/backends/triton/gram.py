"""Squared norms as ⟨XXᵀ, GGᵀ⟩, a tile of the two Gram matrices at a time, in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import cdiv, launch, round_up
from ndsgd_kernels.backends.triton.layer import (
    Layer,
    Window,
    load_gradients,
    load_patches,
    vector_width,
    vectorised,
)
from ndsgd_kernels.backends.triton.numerics import INF, accumulator, binade, dot
from ndsgd_kernels.backends.triton.tiles import Tile, fitted, for_dtype

# A tile leaves its share of the squared norm and of the trace, and its two matrices' magnitudes.
FIELDS = tl.constexpr(4)
# The rounding error is relative to the trace, Σ_t ‖x_t‖²‖g_t‖². Below this share of it, the
# positions have cancelled each other and too few digits are left.
LEAST_SHARE = tl.constexpr(2.0**-6)
LEAST_MAGNITUDE = tl.constexpr(2.0**-90)  # smaller entries may have lost terms to underflow


def _plan(layer: Layer) -> tuple[Tile, int]:
    """The tile, and how many of them cover the upper triangles of one sample."""
    name, depth = for_dtype("gram", layer.x.dtype), max(layer.inputs, layer.outputs)
    tile = fitted(name, ROWS=layer.positions, DEPTH=depth)
    blocks = cdiv(layer.positions, tile["ROWS"])
    return tile, layer.groups * blocks * (blocks + 1) // 2


def gram_cost(layer: Layer) -> int:
    """Multiplications for one sample, padding included."""
    tile, tiles = _plan(layer)
    inputs, outputs = (round_up(size, tile["DEPTH"]) for size in (layer.inputs, layer.outputs))
    return tiles * tile["ROWS"] ** 2 * (layer.taps * inputs + outputs)


def gram_tiles(layer: Layer, window: Window) -> Tensor:
    """Float64 [B, tiles, FIELDS], for `gram_verdict`."""
    (tile, tiles), batch, device = _plan(layer), layer.x.shape[0], layer.x.device
    out = torch.empty(batch, tiles, FIELDS.value, dtype=torch.float64, device=device)
    launch(_gram, batch * tiles, device, layer, out, tiles, window, vector_width(layer), **tile)
    return out


@triton.jit(do_not_specialize=["tiles"])
def _gram(
    layer,
    out,
    tiles,
    WINDOW: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    program, layer = tl.program_id(0), vectorised(layer, VECTOR)
    sample = (program // tiles).to(tl.int64)
    group, pair = program % tiles % layer.groups, program % tiles // layer.groups
    # Walking the wrapped diagonals in turn meets each unordered pair of blocks once.
    blocks = (layer.positions + ROWS - 1) // ROWS
    diagonal, block = pair // blocks, pair % blocks
    left = (block * ROWS + tl.arange(0, ROWS))[:, None]
    right = ((block + diagonal) % blocks * ROWS + tl.arange(0, ROWS))[:, None]
    depth = tl.arange(0, DEPTH)[None, :]

    of_x = tl.zeros((ROWS, ROWS), accumulator(layer.x.dtype.element_ty))
    steps = (layer.inputs + DEPTH - 1) // DEPTH
    for step in range(layer.taps * steps):
        tap, channel = step // steps, step % steps * DEPTH + depth
        channel, wanted = group * layer.inputs + channel, channel < layer.inputs
        a = load_patches(layer, sample, left, tap, channel, wanted, WINDOW)
        b = load_patches(layer, sample, right, tap, channel, wanted, WINDOW)
        of_x = dot(a, tl.trans(b), of_x)
    of_g = tl.zeros((ROWS, ROWS), of_x.dtype)
    for start in range(0, layer.outputs, DEPTH):
        channel, wanted = group * layer.outputs + start + depth, start + depth < layer.outputs
        a = load_gradients(layer, sample, left, channel, wanted)
        b = load_gradients(layer, sample, right, channel, wanted)
        of_g = dot(a, tl.trans(b), of_g)

    x_unit, x_inverse = binade(tl.max(tl.max(tl.abs(of_x), 1), 0))
    g_unit, g_inverse = binade(tl.max(tl.max(tl.abs(of_g), 1), 0))
    terms = (of_x * x_inverse) * (of_g * g_inverse)
    unit = x_unit.to(tl.float64) * g_unit
    on_diagonal = tl.arange(0, ROWS)[:, None] == tl.arange(0, ROWS)[None, :]
    trace = tl.sum(tl.sum(tl.where(on_diagonal, terms, 0), 1), 0)
    out += program.to(tl.int64) * FIELDS
    tl.store(out, tl.sum(tl.sum(terms, 1), 0) * unit * tl.where(diagonal == 0, 1, 2))
    tl.store(out + 1, tl.where(diagonal == 0, trace * unit, 0))
    tl.store(out + 2, x_unit)
    tl.store(out + 3, g_unit)


@triton.jit
def gram_verdict(fields, tiles):
    """A sample's squared norm, and whether cancellation, overflow and underflow all spared it."""
    field = tl.arange(0, FIELDS)
    sums = tl.zeros((64, FIELDS), tl.float64)
    for start in range(0, tiles, 64):
        tile = (start + tl.arange(0, 64).to(tl.int64))[:, None]
        sums += tl.load(fields + tile * FIELDS + field[None, :], tile < tiles, 0.0)
    totals = tl.sum(sums, 0)
    squares = tl.sum(tl.where(field == 0, totals, 0), 0)
    trace = tl.sum(tl.where(field == 1, totals, 0), 0)
    magnitude = tl.min(tl.where(field >= 2, totals, INF), 0)
    sound = (squares >= trace * LEAST_SHARE) & (squares < INF) & (magnitude >= LEAST_MAGNITUDE)
    return squares, sound
