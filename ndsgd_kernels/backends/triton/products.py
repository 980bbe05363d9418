"""Each sample's weight gradient XᵀG, a tile at a time: stored, or only squared and summed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton import tuning
from ndsgd_kernels.backends.triton.gram import FIELDS, gram_cost, gram_tiles, gram_verdict
from ndsgd_kernels.backends.triton.launch import (
    cdiv,
    launch,
    power_of_two,
    round_up,
    splits_to_fill,
)
from ndsgd_kernels.backends.triton.layer import (
    Layer,
    Layers,
    Shape,
    is_depthwise,
    load_gradients,
    load_patches,
    locate,
    vector_width,
)
from ndsgd_kernels.backends.triton.numerics import accumulator, dot, tile_squares, widen
from ndsgd_kernels.backends.triton.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.backends.triton.tiles import (
    TILES,
    Tile,
    fitted,
    for_dtype,
    tile_cost,
    with_small,
)
from ndsgd_kernels.common import precision

# Positions are split as if for this batch, so that neither the kernel nor a sample's result
# depends on the real one.
NOMINAL_BATCH = 32
LEAST_SPAN = 1024  # positions
RIVAL_COST = 2  # times the cheapest tile's estimate, up to which another is worth timing


class Plan(NamedTuple):
    tile: Tile
    depthwise: bool
    tiles: int  # for one sample


def layer_squares(layers: Layers) -> Tensor:
    """Each sample's squared norm over the layers, by the Gram form or by the product."""
    return _fastest(layers, functools.partial(_squares_by, layers), with_gram=True)


def layer_grads(layers: Layers, grads: Tensor) -> Tensor:
    """Fill `grads`, stored as [B, inputs, taps, groups·outputs], and return the squared norms."""
    return _fastest(layers, functools.partial(_grads_by, layers, grads), with_gram=False)


def _fastest(layers: Layers, run: Callable[[str], Tensor], with_gram: bool) -> Tensor:
    shape = layers.first.shape
    names, least = rival_tiles(shape, with_gram)
    if least * layers.number < tuning.LEAST_WORK:
        return run(names[0])
    problem = with_gram, layers.window, power_of_two(shape.positions), shape[1:]
    return run(tuning.choose(names, problem, layers.first.x.device, run))


@functools.lru_cache(1 << 12)
def rival_tiles(shape: Shape, with_gram: bool) -> tuple[list[str], int]:
    """The tiles worth timing, the cheapest by estimate first, and its cost for a sample."""
    costs = {name: _product_cost(shape, name) for name in _product_tiles(shape)}
    if with_gram and "products.depthwise" not in costs:
        costs |= {
            name: gram_cost(shape, name) for name in with_small(for_dtype("gram", shape.dtype))
        }
    names = sorted(costs, key=costs.__getitem__)
    return [name for name in names if costs[name] <= RIVAL_COST * costs[names[0]]], costs[names[0]]


def _product_tiles(layer: Shape) -> list[str]:
    """Those that suit the layer, the smallest first."""
    if is_depthwise(layer.groups, layer.inputs, layer.outputs):
        return ["products.depthwise"]
    if layer.taps > 1 and (layer.inputs % 4 or layer.outputs % 4) and layer.dtype.itemsize < 8:
        return ["products.unaligned"]  # each element has an address of its own to hold
    return with_small(for_dtype("products", layer.dtype))


def _product_cost(layer: Shape, name: str) -> int:
    tile, _, tiles = _plan(layer, name)
    depth = round_up(layer.positions, tile["DEPTH"])
    return tiles * tile_cost(tile["ROWS"], tile["COLUMNS"]) * depth


def _plan(layer: Shape | Layer, name: str) -> Plan:
    rows, columns, groups = layer.taps * layer.inputs, layer.outputs, layer.groups
    depthwise = name == "products.depthwise"
    if depthwise:
        tile, columns, groups = TILES[name], groups * columns, 1
    else:
        tile = fitted(name, ROWS=rows, COLUMNS=columns)
    return Plan(tile, depthwise, groups * cdiv(rows, tile["ROWS"]) * cdiv(columns, tile["COLUMNS"]))


def _squares_by(layers: Layers, name: str) -> Tensor:
    layer = layers.first
    if name.startswith("gram"):
        # The product redoes the unsound samples. Most of its programs end at once, so they are few.
        plan = _plan(layer, _product_tiles(layer.shape)[0])
        lanes = splits_to_fill(layer.x.device, len(layer.x), plan.tiles, per_processor=2)
        return _squares(layers, plan, lanes, None, gram_tiles(layers, name))
    plan = _plan(layer, name)
    if (splits := _splits(layers, plan)) == 1:
        return _squares(layers, plan, plan.tiles, None, None)
    grads = _split_grads(layers, plan, splits).sum(1)
    return sample_squared_norms(list(grads.unflatten(0, (layers.number, len(layer.x)))))


def _grads_by(layers: Layers, grads: Tensor, name: str) -> Tensor:
    plan = _plan(layers.first, name)
    if (splits := _splits(layers, plan)) == 1:
        return _squares(layers, plan, plan.tiles, grads, None)
    parts = _split_grads(layers, plan, splits)
    torch.sum(parts, 1, out=grads.movedim(1, -1).view(parts.shape[0], parts.shape[2]))
    return sample_squared_norms([grads])


def _splits(layers: Layers, plan: Plan) -> int:
    layer, programs = layers.first, NOMINAL_BATCH * layers.number * plan.tiles
    return splits_to_fill(layer.x.device, programs, layer.positions // LEAST_SPAN)


def _squares(
    layers: Layers, plan: Plan, lanes: int, grads: Tensor | None, gram: Tensor | None
) -> Tensor:
    x = layers.first.x
    squares = x.new_empty(layers.number, x.shape[0], lanes, dtype=torch.float64)
    _launch(layers, plan, lanes, 1, grads, squares, gram)
    return squares.sum((0, 2))


def _split_grads(layers: Layers, plan: Plan, splits: int) -> Tensor:
    """[samples, splits, weights]: a small weight's gradients, from each span of the positions."""
    layer = layers.first
    weights = layer.inputs * layer.taps * layer.groups * layer.outputs
    dtype = precision.accumulator(layer.x.dtype)
    parts = layer.x.new_empty(layers.samples, splits, weights, dtype=dtype)
    _launch(layers, plan, plan.tiles, splits, parts, None, None)
    return parts


def _launch(
    layers: Layers,
    plan: Plan,
    lanes: int,
    splits: int,
    grads: Tensor | None,
    squares: Tensor | None,
    gram: Tensor | None,
) -> None:
    layer = layers.first
    span = round_up(cdiv(layer.positions, splits), plan.tile["DEPTH"])
    counts = 0 if gram is None else gram.shape[1], plan.tiles, lanes, splits, span
    constants = layers.window, vector_width(layer), plan.depthwise
    arguments = layer, layers.table, grads, squares, gram, *counts, *constants
    launch(_products, layers.samples * splits * lanes, layer.x.device, *arguments, **plan.tile)


@triton.jit(do_not_specialize=["gram_count", "tiles", "lanes", "splits"])
def _products(
    layer,
    table,
    grads,
    squares,
    gram,
    gram_count,
    tiles,
    lanes,
    splits,
    span,
    WINDOW: tl.constexpr,
    VECTOR: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A program takes every `lanes`-th tile of one sample, over one span of its positions."""
    program = tl.program_id(0)
    lane, part = program % lanes, program // lanes
    sample, layer = locate(layer, table, part // splits, VECTOR)
    begin = part % splits * span
    end = tl.minimum(begin + span, layer.positions)
    total = tl.zeros((), tl.float64)
    if gram is not None:
        value, sound = gram_verdict(gram + part.to(tl.int64) * gram_count * FIELDS, gram_count)
        total = tl.where(sound & (lane == 0), value, 0)
        tiles = tl.where(sound, 0, tiles)

    height, channels = layer.taps * layer.inputs, layer.groups * layer.outputs
    width = channels if DEPTHWISE else layer.outputs
    down, across = (height + ROWS - 1) // ROWS, (width + COLUMNS - 1) // COLUMNS
    for tile in range(lane, tiles, lanes):
        rows = tile % down * ROWS + tl.arange(0, ROWS)
        columns = tile // down % across * COLUMNS + tl.arange(0, COLUMNS)
        outputs = tile // (down * across) * width + columns
        tap, channel = rows // layer.inputs, rows % layer.inputs
        block = tap, channel, rows < height, outputs, columns < width
        if DEPTHWISE:
            product = _depthwise_tile(layer, sample, block, begin, end, WINDOW, DEPTH)
        else:
            group = tile // (down * across)
            product = _dense_tile(layer, sample, group, block, begin, end, WINDOW, DEPTH)
        if grads is not None:
            place = (part.to(tl.int64) * height + channel * layer.taps + tap) * channels
            inside = (rows < height)[:, None] & (columns < width)[None, :]
            tl.store(grads + place[:, None] + outputs[None, :], product, inside)
        if squares is not None:
            total += tile_squares(product)
    if squares is not None:
        tl.store(squares + program, total)


@triton.jit
def _dense_tile(layer, sample, group, block, begin, end, WINDOW: tl.constexpr, DEPTH: tl.constexpr):
    tap, channel, in_rows, outputs, in_columns = block
    patch = tap[:, None], (group * layer.inputs + channel)[:, None], in_rows[:, None]
    total = tl.zeros((tap.shape[0], outputs.shape[0]), accumulator(layer.x.dtype.element_ty))
    for start in range(begin, end, DEPTH):
        position = start + tl.arange(0, DEPTH)
        patches = load_patches(layer, sample, position[None, :], *patch, WINDOW)
        grad = load_gradients(
            layer, sample, position[:, None], outputs[None, :], in_columns[None, :]
        )
        total = dot(patches, grad, total)
    return tl.where(in_rows[:, None] & in_columns[None, :], total, 0)  # padding may hold 0·∞


@triton.jit
def _depthwise_tile(layer, sample, block, begin, end, WINDOW: tl.constexpr, DEPTH: tl.constexpr):
    """Columns belong to different groups, so this is an elementwise product in three axes."""
    tap, channel, in_rows, outputs, in_columns = block
    inputs = channel[:, None] + (outputs // layer.outputs * layer.inputs)[None, :]
    inside = in_rows[:, None] & in_columns[None, :]
    patch = tap[None, :, None], inputs[None, :, :], inside[None, :, :]
    shape: tl.constexpr = (DEPTH, tap.shape[0], outputs.shape[0])
    total = tl.zeros(shape, accumulator(layer.x.dtype.element_ty))
    for start in range(begin, end, DEPTH):
        position = (start + tl.arange(0, DEPTH))[:, None, None]
        patches = load_patches(layer, sample, position, *patch, WINDOW)
        grad = load_gradients(
            layer, sample, position, outputs[None, None, :], in_columns[None, None, :]
        )
        total += widen(patches) * widen(grad)
    return tl.where(inside, tl.sum(total, 0), 0)
