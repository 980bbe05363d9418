"""Where the samples lie in a tensor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ndsgd_kernels.clipping.graph import Shape

NOBODY = -1  # the owner of elements that get no gradient


@dataclass(slots=True, eq=False)
class Layout:
    """Element e, counted row-major, lies in slot (e // run) % slots, so a reshape changes nothing.

    Slot i is sample i's, unless the model reordered or routed rows: then `owners` says whose it is.
    """

    slots: int
    run: int
    owners: Tensor | None = None

    @staticmethod
    def along(shape: Shape, axis: int) -> "Layout":
        return Layout(shape[axis], math.prod(shape[axis + 1 :]))

    def locate(self, shape: Shape) -> tuple[int, int] | None:
        """The axis that holds all the slots, and how many of its indices make one run."""
        if self.slots == 1:
            return (0, shape[0]) if shape else None
        below = 1
        for axis in range(len(shape) - 1, -1, -1):
            through = below * shape[axis]
            if through > self.run:
                fits = self.run % below == 0 and through % (self.run * self.slots) == 0
                return (axis, self.run // below) if fits else None
            below = through
        return None

    def row_owners(self, rows: int, width: int, device: torch.device) -> Tensor:
        """The owner of each of these rows, of which `width` make one run."""
        slots = torch.arange(rows, device=device) // width % self.slots
        return slots if self.owners is None else self.owners[slots]

    def spread(self, values: Tensor, shape: Shape) -> Tensor:
        """One value per sample, as a tensor that broadcasts to `shape`."""
        if self.owners is not None:
            values = values[self.owners].masked_fill(self.owners == NOBODY, 0)
        place = self.locate(shape)
        if place is None:
            return values[None, :, None].expand(self._outer(shape), -1, self.run).reshape(shape)
        axis, width = place
        line = values[None, :, None].expand(shape[axis] // (self.slots * width), -1, width)
        return line.reshape(-1, *[1] * (len(shape) - axis - 1))

    def by_sample(self, tensor: Tensor, axis: int, width: int, batch: int) -> Tensor:
        """Add a leading sample axis; `axis` keeps each sample's own rows, padded with zeros."""
        if self.owners is None:
            if batch == 1:
                return tensor[None]
            if axis == 0 and len(tensor) == self.slots * width:
                return tensor.view(self.slots, width, *tensor.shape[1:])
            parts = tensor.unflatten(axis, (-1, self.slots, width))
            return parts.movedim(axis + 1, 0).flatten(axis + 1, axis + 2)
        owners = self.row_owners(tensor.shape[axis], width, tensor.device)
        return gather_rows(tensor.movedim(axis, 0), owners, batch).movedim(1, axis + 1)

    def _outer(self, shape: Shape) -> int:
        return math.prod(shape) // (self.slots * self.run)


def gather_rows(rows: Tensor, owners: Tensor, count: int) -> Tensor:
    """[count, most, ...]: the rows of each owner, padded with zeros."""
    owners, order = owners.sort(stable=True)
    owned = owners != NOBODY
    owners, order = owners[owned], order[owned]
    places = torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
    most = int(places.max()) + 1 if len(places) else 1
    return rows.new_zeros(count, most, *rows.shape[1:]).index_put_((owners, places), rows[order])


def merge(first: Layout, second: Layout, shape: Shape) -> Layout | None:
    """The layout of the sum of two gradients, or None if two samples meet in an element."""
    if first.owners is second.owners and (first.slots, first.run) == (second.slots, second.run):
        return first
    owners = first.owners if second.owners is None else second.owners
    if owners is None:
        return None
    run = math.gcd(first.run, second.run)
    slots = math.prod(shape) // run
    a, b = (each.row_owners(slots, each.run // run, owners.device) for each in (first, second))
    if ((a != b) & (a != NOBODY) & (b != NOBODY)).any():
        return None
    return Layout(slots, run, torch.maximum(a, b))


def from_owners(owners: Tensor) -> Layout:
    """The coarsest layout that agrees with a tensor of each element's owner."""
    shape = list(owners.shape)
    first, last = 0, len(shape)
    while first < last and (rest := _collapse(owners, -1)) is not None:
        owners, last = rest, last - 1
    while first < last and (rest := _collapse(owners, 0)) is not None:
        owners, first = rest, first + 1
    return Layout(owners.numel(), math.prod(shape[last:]), owners.reshape(-1).long())


def _collapse(owners: Tensor, axis: int) -> Tensor | None:
    """Drop an axis that is one sample's all along. The last one left keeps its vacant rows."""
    highest = owners.amax(axis, keepdim=True)
    agrees = owners == highest
    if owners.ndim > 1:
        agrees |= owners == NOBODY
    return highest.squeeze(axis) if agrees.all() else None


def regular(layout: Layout, shape: Shape, batch: int) -> Layout:
    """The layout without its table of owners, if the samples turn out to be in order."""
    if layout.owners is None or layout.slots % batch:
        return layout
    present = (layout.owners != NOBODY).nonzero()[:, 0]
    owners = layout.owners[present]
    strides = {math.prod(shape[axis:]) for axis in range(1, len(shape) + 1)}
    widths = {layout.slots // batch, *(s // layout.run for s in strides if s % layout.run == 0)}
    for width in sorted(widths, reverse=True):
        if layout.slots % (width * batch) == 0 and torch.equal(present // width % batch, owners):
            return Layout(batch, layout.run * width)
    return layout
