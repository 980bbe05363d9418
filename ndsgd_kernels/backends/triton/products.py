"""Each sample's weight gradient XᵀG, a tile at a time: stored, or only squared and summed."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.gram import FIELDS, gram_cost, gram_tiles, gram_verdict
from ndsgd_kernels.backends.triton.launch import cdiv, launch, round_up, splits_to_fill
from ndsgd_kernels.backends.triton.layer import (
    Layer,
    Window,
    is_depthwise,
    load_gradients,
    load_patches,
    vector_width,
    vectorised,
)
from ndsgd_kernels.backends.triton.numerics import accumulator, dot, tile_squares, widen
from ndsgd_kernels.backends.triton.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.backends.triton.tiles import TILES, Tile, fitted, for_dtype
from ndsgd_kernels.common import precision

# Positions are split as if for this batch, so that neither the kernel nor a sample's result
# depends on the real one.
NOMINAL_BATCH = 32
LEAST_SPAN = 1024  # positions


class Plan(NamedTuple):
    tile: Tile
    depthwise: bool
    tiles: int  # for one sample


def layer_squares(layer: Layer, window: Window) -> Tensor:
    """Each sample's squared norm, by the cheaper form. The product redoes unsound Gram results."""
    plan = _plan(layer)
    tile = plan.tile
    cost = plan.tiles * tile["ROWS"] * tile["COLUMNS"] * round_up(layer.positions, tile["DEPTH"])
    if not plan.depthwise and gram_cost(layer) < cost:
        # Most of these programs end at once, so there are few of them.
        lanes = splits_to_fill(layer.x.device, layer.x.shape[0], plan.tiles, per_processor=2)
        return _squares(layer, window, plan, lanes, None, gram_tiles(layer, window))
    if (splits := _splits(layer, plan)) > 1:
        return sample_squared_norms([_split_grads(layer, window, plan, splits).sum(1)])
    return _squares(layer, window, plan, plan.tiles, None, None)


def layer_grads(layer: Layer, window: Window, grads: Tensor) -> Tensor:
    """Fill `grads`, stored as [B, inputs, taps, groups·outputs], and return the squared norms."""
    plan = _plan(layer)
    if (splits := _splits(layer, plan)) == 1:
        return _squares(layer, window, plan, plan.tiles, grads, None)
    parts = _split_grads(layer, window, plan, splits)
    torch.sum(parts, 1, out=grads.movedim(1, -1).view(parts.shape[0], parts.shape[2]))
    return sample_squared_norms([grads])


def _plan(layer: Layer) -> Plan:
    rows, columns, groups = layer.taps * layer.inputs, layer.outputs, layer.groups
    depthwise = is_depthwise(groups, layer.inputs, layer.outputs)
    if depthwise:
        tile, columns, groups = TILES["products.depthwise"], groups * columns, 1
    else:
        name = for_dtype("products", layer.x.dtype)
        if layer.taps > 1 and (layer.inputs % 4 or layer.outputs % 4) and layer.x.itemsize < 8:
            name = "products.unaligned"  # each element has an address of its own to hold
        tile = fitted(name, ROWS=rows, COLUMNS=columns)
    return Plan(tile, depthwise, groups * cdiv(rows, tile["ROWS"]) * cdiv(columns, tile["COLUMNS"]))


def _splits(layer: Layer, plan: Plan) -> int:
    most = layer.positions // LEAST_SPAN
    return splits_to_fill(layer.x.device, NOMINAL_BATCH * plan.tiles, most)


def _squares(
    layer: Layer, window: Window, plan: Plan, lanes: int, grads: Tensor | None, gram: Tensor | None
) -> Tensor:
    squares = layer.x.new_empty(layer.x.shape[0], lanes, dtype=torch.float64)
    _launch(layer, window, plan, lanes, 1, grads, squares, gram)
    return squares.sum(1)


def _split_grads(layer: Layer, window: Window, plan: Plan, splits: int) -> Tensor:
    """[B, splits, weights]: a small weight's gradients, from each span of the positions."""
    weights = layer.inputs * layer.taps * layer.groups * layer.outputs
    dtype = precision.accumulator(layer.x.dtype)
    parts = layer.x.new_empty(layer.x.shape[0], splits, weights, dtype=dtype)
    _launch(layer, window, plan, plan.tiles, splits, parts, None, None)
    return parts


def _launch(
    layer: Layer,
    window: Window,
    plan: Plan,
    lanes: int,
    splits: int,
    grads: Tensor | None,
    squares: Tensor | None,
    gram: Tensor | None,
) -> None:
    span = round_up(cdiv(layer.positions, splits), plan.tile["DEPTH"])
    counts = 0 if gram is None else gram.shape[1], plan.tiles, lanes, splits, span
    arguments = layer, grads, squares, gram, *counts, window, vector_width(layer), plan.depthwise
    launch(_products, layer.x.shape[0] * splits * lanes, layer.x.device, *arguments, **plan.tile)


@triton.jit(do_not_specialize=["gram_count", "tiles", "lanes", "splits"])
def _products(
    layer,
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
    program, layer = tl.program_id(0), vectorised(layer, VECTOR)
    lane, part = program % lanes, program // lanes
    sample, begin = (part // splits).to(tl.int64), part % splits * span
    end = tl.minimum(begin + span, layer.positions)
    total = tl.zeros((), tl.float64)
    if gram is not None:
        value, sound = gram_verdict(gram + sample * gram_count * FIELDS, gram_count)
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
