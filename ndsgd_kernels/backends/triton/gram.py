"""Squared norms as ⟨XXᵀ, GGᵀ⟩, a tile of the two Gram matrices at a time, in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.launch import launch, round_up
from ndsgd_kernels.backends.triton.layer import (
    Layer,
    Layers,
    Shape,
    load_gradients,
    load_patches,
    locate,
    vector_width,
)
from ndsgd_kernels.backends.triton.numerics import INF, accumulator, binade, dot
from ndsgd_kernels.backends.triton.tiles import SMALLEST_BLOCK, Tile, fitted, tile_cost

# A tile leaves its share of the squared norm and of the trace, and its two matrices' magnitudes.
FIELDS = tl.constexpr(4)
# The rounding error is relative to the trace, Σ_t ‖x_t‖²‖g_t‖². Below this share of it, the
# positions have cancelled each other and too few digits are left.
LEAST_SHARE = tl.constexpr(2.0**-6)
LEAST_MAGNITUDE = tl.constexpr(2.0**-90)  # smaller entries may have lost terms to underflow


def _plan(layer: Shape | Layer, name: str) -> tuple[Tile, int, int]:
    """The tile, and how many square and edge tiles cover the upper triangle of one group.

    A few positions past a whole number of blocks, as a ViT's 197 or 257 are, get a narrow edge.
    """
    tile = fitted(name, ROWS=layer.positions, DEPTH=max(layer.inputs, layer.outputs))
    blocks, rest = divmod(layer.positions, tile["ROWS"])
    tile["EDGE"] = SMALLEST_BLOCK if blocks and 0 < rest <= SMALLEST_BLOCK else 0
    if rest and not tile["EDGE"]:
        blocks += 1
    return tile, blocks * (blocks + 1) // 2, blocks + 1 if tile["EDGE"] else 0


def gram_cost(layer: Shape, name: str) -> int:
    """For one sample, padding included."""
    tile, squares, edges = _plan(layer, name)
    rows = tile["ROWS"]
    inputs, outputs = (round_up(size, tile["DEPTH"]) for size in (layer.inputs, layer.outputs))
    triangle = squares * tile_cost(rows, rows) + edges * tile_cost(rows, tile["EDGE"])
    return layer.groups * triangle * (layer.taps * inputs + outputs)


def gram_tiles(layers: Layers, name: str) -> Tensor:
    """Float64 [samples, tiles, FIELDS], for `gram_verdict`."""
    layer = layers.first
    tile, squares, edges = _plan(layer, name)
    tiles = layer.groups * (squares + edges)
    out = layer.x.new_empty(layers.samples, tiles, FIELDS.value, dtype=torch.float64)
    arguments = layer, layers.table, out, tiles, layers.window, vector_width(layer)
    launch(_gram, layers.samples * tiles, out.device, *arguments, **tile)
    return out


@triton.jit(do_not_specialize=["tiles"])
def _gram(
    layer,
    table,
    out,
    tiles,
    WINDOW: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    program = tl.program_id(0)
    sample, layer = locate(layer, table, program // tiles, VECTOR)
    group, pair = program % tiles % layer.groups, program % tiles // layer.groups
    out += program.to(tl.int64) * FIELDS
    blocks = (layer.positions - EDGE + ROWS - 1) // ROWS
    squares = blocks * (blocks + 1) // 2
    if EDGE > 0 and pair >= squares:
        left, right = (pair - squares) * ROWS, blocks * ROWS
        _tile(layer, sample, group, left, right, out, WINDOW, ROWS, EDGE, DEPTH)
    else:
        # Walking the wrapped diagonals in turn meets each unordered pair of blocks once.
        left, right = pair % blocks * ROWS, (pair + pair // blocks) % blocks * ROWS
        _tile(layer, sample, group, left, right, out, WINDOW, ROWS, ROWS, DEPTH)


@triton.jit
def _tile(
    layer,
    sample,
    group,
    first_row,
    first_column,
    out,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    left = (first_row + tl.arange(0, ROWS))[:, None]
    right = (first_column + tl.arange(0, COLUMNS))[:, None]
    depth = tl.arange(0, DEPTH)[None, :]

    of_x = tl.zeros((ROWS, COLUMNS), accumulator(layer.x.dtype.element_ty))
    steps = (layer.inputs + DEPTH - 1) // DEPTH
    for step in range(layer.taps * steps):
        tap, channel = step // steps, step % steps * DEPTH + depth
        channel, wanted = group * layer.inputs + channel, channel < layer.inputs
        a = load_patches(layer, sample, left, tap, channel, wanted, WINDOW)
        b = load_patches(layer, sample, right, tap, channel, wanted, WINDOW)
        of_x = dot(a, tl.trans(b), of_x)
    of_g = tl.zeros((ROWS, COLUMNS), of_x.dtype)
    for start in range(0, layer.outputs, DEPTH):
        channel, wanted = group * layer.outputs + start + depth, start + depth < layer.outputs
        a = load_gradients(layer, sample, left, channel, wanted)
        b = load_gradients(layer, sample, right, channel, wanted)
        of_g = dot(a, tl.trans(b), of_g)

    # Reducing a product one axis at a time crashes Triton 3.6 on sm_100.
    x_unit, x_inverse = binade(tl.max(tl.abs(of_x)))
    g_unit, g_inverse = binade(tl.max(tl.abs(of_g)))
    terms = (of_x * x_inverse) * (of_g * g_inverse)
    unit = x_unit.to(tl.float64) * g_unit
    on_diagonal = tl.arange(0, ROWS)[:, None] == tl.arange(0, COLUMNS)[None, :]
    trace = tl.sum(tl.where(on_diagonal, terms, 0))
    tl.store(out, tl.sum(terms) * unit * tl.where(first_row == first_column, 1, 2))
    tl.store(out + 1, tl.where(first_row == first_column, trace * unit, 0))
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
