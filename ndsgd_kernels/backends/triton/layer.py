"""One description of a linear or convolution layer, for the kernels that take its gradient.

A linear layer is a convolution without a window. The kernels read patches straight from x.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ndsgd_kernels.backends.triton.copies import aligned, channels_last, is_aligned
from ndsgd_kernels.backends.triton.launch import strides
from ndsgd_kernels.backends.triton.table import MOST_ROWS, Table, as_pointer, find_row

MAX_EXTENT = 1 << 30  # a sample's positions and a weight's axes are counted in 32 bits
# Groups with at most this many channel pairs would leave a tensor-core tile nearly empty.
DEPTHWISE_PAIRS = 8

# Kernel size, stride, padding and dilation of each spatial axis, innermost first.
Window = tuple[tuple[int, int, int, int], ...]


class Shape(NamedTuple):
    """What the choice of a layer's tiles depends on."""

    positions: int
    groups: int
    inputs: int
    outputs: int
    taps: int
    dtype: torch.dtype


class Layer(NamedTuple):
    """x is [B, input positions, groups·inputs] and g is [B, positions, groups·outputs]."""

    x: Tensor
    g: Tensor
    x_sample_stride: int
    x_position_stride: int
    x_channel_stride: int
    g_sample_stride: int
    g_position_stride: int
    g_channel_stride: int
    positions: int
    groups: int
    inputs: int
    outputs: int
    taps: int
    sizes: tuple[int, ...]  # of x and of g along each axis of the window, in turn

    @property
    def shape(self) -> Shape:
        return Shape(
            self.positions, self.groups, self.inputs, self.outputs, self.taps, self.x.dtype
        )


class Layers(NamedTuple):
    """Like layers that share their launches. The table has the addresses of each one's x and g."""

    first: Layer
    window: Window = ()
    number: int = 1
    table: Table | None = None

    @property
    def samples(self) -> int:
        return self.number * self.first.x.shape[0]


def linear(a: Tensor, g: Tensor) -> Layer:
    """Odd widths are padded with zeros if the kernels will read them more than once."""
    prepared = channels_last if a.shape[1] == 1 else aligned
    return _layer(prepared(a), prepared(g), 1, 1, ())


def like_layers(inputs: list[Tensor], grads: list[Tensor]) -> Iterator[list[int]]:
    """The places of the linear layers that one launch can take. Those to be copied go alone."""
    alike = defaultdict(list)
    for place, (a, g) in enumerate(zip(inputs, grads, strict=True)):
        misplaced = (a.data_ptr() | g.data_ptr()) % 16
        alike[a.shape, g.shape, a.stride(), g.stride(), a.dtype, misplaced].append(place)
    for places in alike.values():
        step = MOST_ROWS if is_aligned(inputs[places[0]]) and is_aligned(grads[places[0]]) else 1
        for start in range(0, len(places), step):
            yield places[start : start + step]


def convolution(
    x: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Layers:
    """A channels-first tensor is copied unless its positions can be loaded as aligned vectors."""
    window = tuple(zip(kernel_size, stride, padding, dilation, strict=True))[::-1]
    sizes = tuple(size[axis] for axis in range(x.ndim - 1, 1, -1) for size in (x.shape, g.shape))
    if all(axis[:3] == (1, 1, 0) for axis in window):
        window, sizes = (), ()
    inputs, outputs = x.shape[1] // groups, g.shape[1] // groups
    x, g = x.flatten(2).mT, g.flatten(2).mT
    # Widths in between need a `vector_width`, which suits channels-last tensors only.
    whole_vectors = g.shape[1] % 16 == 0 and math.gcd(inputs, outputs, 16) in (1, 16)
    in_place = whole_vectors and not is_depthwise(groups, inputs, outputs)
    if not (in_place and x.stride(1) == 1 and not window):
        x = channels_last(x)
    if not (in_place and g.stride(1) == 1):
        g = channels_last(g)
    return Layers(_layer(x, g, groups, math.prod(kernel_size), sizes), window)


def is_depthwise(groups: int, inputs: int, outputs: int) -> bool:
    return groups > 1 and inputs * outputs <= DEPTHWISE_PAIRS


def _layer(x: Tensor, g: Tensor, groups: int, taps: int, sizes: tuple[int, ...]) -> Layer:
    (_, x_positions, x_width), (_, positions, g_width) = x.shape, g.shape
    if max(x_positions, positions, x_width * taps, g_width) > MAX_EXTENT:
        raise ValueError("on a GPU, a sample may have at most 2**30 positions and 2**30 features")
    widths = x_width // groups, g_width // groups
    return Layer(x, g, *strides(x), *strides(g), positions, groups, *widths, taps, sizes)


def vector_width(layer: Layer) -> int:
    """The channels that one load may take: 16 bytes' worth at most."""
    steps = (
        layer.x_sample_stride,
        layer.x_position_stride,
        layer.g_sample_stride,
        layer.g_position_stride,
    )
    return math.gcd(16 // layer.x.itemsize, layer.inputs, layer.outputs, *steps)


@triton.jit
def locate(layer, table, unit, VECTOR: tl.constexpr):
    """Of the like layers in `table`, the one that a unit of work is in, and its place there.

    The layer is seen to divide by its `vector_width`, as Triton notices only multiples of 16.
    """
    x, g = layer.x, layer.g
    if table is not None:
        unit, x_address, g_address = find_row(table, unit)
        x = as_pointer(x_address, x.dtype.element_ty, True)
        g = as_pointer(g_address, g.dtype.element_ty, True)
    return unit.to(tl.int64), Layer(
        x,
        g,
        layer.x_sample_stride // VECTOR * VECTOR,
        layer.x_position_stride // VECTOR * VECTOR,
        layer.x_channel_stride,
        layer.g_sample_stride // VECTOR * VECTOR,
        layer.g_position_stride // VECTOR * VECTOR,
        layer.g_channel_stride,
        layer.positions,
        layer.groups,
        layer.inputs // VECTOR * VECTOR,
        layer.outputs // VECTOR * VECTOR,
        layer.taps,
        layer.sizes,
    )


@triton.jit
def load_patches(layer, sample, position, tap, channel, wanted, WINDOW: tl.constexpr):
    """What `position` sees of x through `tap`, with zeros for padding. The indices broadcast.

    This runs in the innermost loops. Unsigned, a division is cheaper and one test bounds both ends.
    """
    inside = position < layer.positions
    row = position
    if len(WINDOW) > 0:
        row, pitch = 0, 1
        for axis in tl.static_range(len(WINDOW)):
            size, outputs = layer.sizes[2 * axis], layer.sizes[2 * axis + 1]
            kernel, stride, padding, dilation = WINDOW[axis]
            place = position
            if axis < len(WINDOW) - 1:
                position = (place.to(tl.uint32) // tl.cast(outputs, tl.uint32)).to(tl.int32)
                place -= position * outputs
            at = place * stride + (tap % kernel * dilation - padding)
            inside &= at.to(tl.uint32) < tl.cast(size, tl.uint32)
            row += at * pitch
            tap, pitch = tap // kernel, pitch * size
    x = layer.x + sample * layer.x_sample_stride + row.to(tl.int64) * layer.x_position_stride
    return tl.load(x + channel.to(tl.int64) * layer.x_channel_stride, inside & wanted, 0.0)


@triton.jit
def load_gradients(layer, sample, position, channel, wanted):
    g = layer.g + sample * layer.g_sample_stride + position.to(tl.int64) * layer.g_position_stride
    inside = position < layer.positions
    return tl.load(g + channel.to(tl.int64) * layer.g_channel_stride, inside & wanted, 0.0)
