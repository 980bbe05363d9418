"""Which sample each element of a tensor belongs to."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch.nodes import Shape

NOBODY = -1  # the owner of padding, and of elements that no sample's data or gradient reaches


class Digit(NamedTuple):
    """Element e of a tensor, counted row-major, has the value (e // stride) % size."""

    size: int
    stride: int


class Place(NamedTuple):
    """Where a digit lies: it changes every `width` indices of `axis`."""

    axis: int
    width: int


@dataclass(slots=True, eq=False)
class Layout:
    """An element's owner is `owners[its digits]`, or its one digit if there is no table.

    Digits count elements and not axes, so a reshape changes nothing. With 4 samples:

    - [4, 7, 3], a sample to a row, is (Digit(4, 21),), and so is its view [28, 3];
    - the transpose [7, 4, 3] is (Digit(4, 3),);
    - 11 rows selected by a mask, [11, 3], are (Digit(11, 3),) with a table of 11 owners;
    - documents packed in [2, 7, 3] are (Digit(2, 21), Digit(7, 3)) with a [2, 7] table;
    - a tensor that is all one sample's has no digit, and a table of one entry.
    """

    digits: tuple[Digit, ...]
    owners: Tensor | None = None
    has_gaps: bool = False  # some owner may be NOBODY

    @staticmethod
    def along(shape: Shape, axis: int) -> "Layout":
        return Layout((Digit(shape[axis], math.prod(shape[axis + 1 :])),))

    @staticmethod
    def of_map(owners: Tensor, shape: Shape, has_gaps: bool) -> "Layout":
        """From a tensor of owners that broadcasts to `shape`. It reads no value."""
        axes = [axis for axis, size in enumerate(owners.shape) if size != 1]
        digits = tuple(Digit(shape[axis], math.prod(shape[axis + 1 :])) for axis in axes)
        return Layout(digits, owners.reshape([digit.size for digit in digits]), has_gaps)

    def places(self, shape: Shape) -> list[Place] | None:
        """Where each digit lies, or None if one is spread over several axes."""
        places = []
        for size, stride in self.digits:
            axis, below = len(shape) - 1, 1
            while axis >= 0 and below * shape[axis] <= stride:
                below *= shape[axis]
                axis -= 1
            if axis < 0 or not below or stride % below or below * shape[axis] % (stride * size):
                return None
            places.append(Place(axis, stride // below))
        return places

    def owner_map(self, shape: Shape, device: torch.device | None = None) -> Tensor:
        """Each element's owner, with size 1 on the axes along which the owner stays the same."""
        device = device if self.owners is None else self.owners.device
        values = tuple(_digit_values(digit, shape, device) for digit in self.digits)
        if not values:
            single = torch.tensor(0) if self.owners is None else self.owners
            return single.reshape([1] * len(shape))
        return values[0] if self.owners is None else self.owners[values]

    def spread(self, values: Tensor, shape: Shape) -> Tensor:
        """One value for each sample, as a tensor that broadcasts to `shape`. Nobody gets 0."""
        if self.owners is None and len(self.digits) < 2:
            if not self.digits:
                return values.view(())
            if places := self.places(shape):
                (axis, width), size = places[0], len(values)
                line = values[None, :, None].expand(shape[axis] // (size * width), -1, width)
                return line.reshape(-1, *[1] * (len(shape) - axis - 1))
        return torch.cat([values, values.new_zeros(1)])[self.owner_map(shape).to(values.device)]

    def sum(self, values: Tensor, batch: int) -> Tensor:
        """[B]: the total of each sample's elements."""
        if self.owners is None:
            stride = self.digits[0].stride if self.digits else 1
            return values.reshape(-1, batch, stride).sum((0, 2))
        owners = self.owner_map(tuple(values.shape)).to(values.device)
        slots, parts = owners.flatten() % (batch + 1), values.sum_to_size(owners.shape).flatten()
        return values.new_zeros(batch + 1).index_add_(0, slots, parts)[:-1]

    def equals(self, other: "Layout") -> bool:
        """True only if it is certain without reading from a GPU."""
        if self.digits != other.digits:
            return False
        first, second = self.owners, other.owners
        if first is None or second is None or first is second:
            return first is second
        return first.is_cpu and second.is_cpu and torch.equal(first, second)


# Every element is the only sample's.
ONLY_SAMPLE = Layout(())


def _digit_values(digit: Digit, shape: Shape, device: torch.device | None) -> Tensor:
    """The digit of each element, over the fewest axes that decide it."""
    first, last, below = 0, len(shape), 1
    while last and digit.stride % (below * shape[last - 1]) == 0:
        last -= 1
        below *= shape[last]
    while first < last and math.prod(shape[first + 1 :]) % (digit.stride * digit.size) == 0:
        first += 1
    flat = torch.arange(math.prod(shape[first:last]), device=device)
    if digit.stride != below or len(flat) != digit.size:
        flat = flat * below // digit.stride % digit.size
    return flat.view([1] * first + list(shape[first:last]) + [1] * (len(shape) - last))


def agreed(owners: Tensor, axes: list[int]) -> Tensor | None:
    """The one owner along these axes, gaps aside; None if two samples share a line."""
    if not (axes := [axis for axis in axes if owners.shape[axis] != 1]):
        return owners
    highest = owners.amax(axes, keepdim=True)
    return highest if ((owners == highest) | (owners == NOBODY)).all() else None


def merge(first: Layout, second: Layout, shape: Shape, batch: int) -> Layout | None:
    """The layout of a sum of two tensors, or None if two samples meet in an element."""
    if first.equals(second):
        return first
    if first.owners is None and second.owners is None:
        return None
    a, b = first.owner_map(shape), second.owner_map(shape)
    a, b = (a.to(b.device), b) if a.is_cpu else (a, b.to(a.device))
    if ((a != b) & (a != NOBODY) & (b != NOBODY)).any():
        return None
    merged = torch.maximum(a, b)
    for layout, owners in ((first, a), (second, b)):
        if (merged == owners).all():
            return layout
    return from_owners(merged, shape, batch, first.has_gaps and second.has_gaps)


def from_owners(owners: Tensor, shape: Shape, batch: int, has_gaps: bool = True) -> Layout:
    """The simplest layout for a map of owners. Only a map on the CPU is looked into."""
    if not owners.is_cpu or not owners.numel():
        return Layout.of_map(owners, shape, has_gaps)
    for axis in range(owners.ndim):
        if owners.shape[axis] != 1 and (owners == (line := owners.narrow(axis, 0, 1))).all():
            owners = line
    layout = Layout.of_map(owners, shape, bool(owners.min() == NOBODY))
    return in_order(layout, batch) or layout


def in_order(layout: Layout, batch: int) -> Layout | None:
    """The layout without its table, if the samples follow each other, gaps aside."""
    digits, table = layout.digits, layout.owners
    if table is None or not digits or table.numel() % batch or not table.is_cpu:
        return None
    if any(a.stride != b.size * b.stride for a, b in itertools.pairwise(digits)):
        return None
    owners = table.reshape(-1)
    widths = {len(owners) // batch, 1, digits[-1].size, int((owners != owners[0]).int().argmax())}
    for width in sorted(widths, reverse=True):
        if width and len(owners) % (width * batch) == 0:
            expected = torch.arange(len(owners)) // width % batch
            if ((owners == expected) | ((owners == NOBODY) & (not layout.has_gaps))).all():
                return Layout((Digit(batch, digits[-1].stride * width),))
    return None
