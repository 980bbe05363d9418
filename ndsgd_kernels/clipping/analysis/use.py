"""An op at which the samples share a parameter, and how its rows are split among them."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch import nodes, saved
from ndsgd_kernels.clipping._torch.nodes import NESTED, Shape
from ndsgd_kernels.clipping.analysis.graph import Vertex
from ndsgd_kernels.clipping.analysis.layout import NOBODY, Layout, in_order

# Samples are padded to a common length in buckets, within which lengths differ by at most this.
BUCKET_RATIO = 1.5


class Segments:
    """Rows that belong to the samples in unequal numbers, or out of order."""

    def __init__(self, owners: Tensor, batch: int) -> None:
        self.owners, self.batch = owners, batch
        self._slots: dict[torch.device, Tensor] = {}

    def slots(self, device: torch.device) -> Tensor:
        """Each row's sample, with B for nobody."""
        if device not in self._slots:
            self._slots[device] = self.owners.to(device) % (self.batch + 1)
        return self._slots[device]

    def sum(self, per_row: Tensor) -> Tensor:
        """[B, ...] from [rows, ...]."""
        totals = per_row.new_zeros(self.batch + 1, *per_row.shape[1:], dtype=_wide(per_row))
        return totals.index_add_(0, self.slots(per_row.device), per_row.to(totals.dtype))[:-1]

    def spread(self, per_sample: Tensor) -> Tensor:
        return torch.cat([per_sample, per_sample.new_zeros(1)])[self.slots(per_sample.device)]

    def padded(self, rows: Tensor) -> Tensor:
        """[B, most, ...]: the rows of each sample, then zeros."""
        return gather_rows(rows, *self._whole)

    @functools.cached_property
    def buckets(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Samples of like length, each set with its [samples, longest] rows and their padding."""
        lengths, samples = self._counts.sort(descending=True)
        found, start, listed = [], 0, lengths.tolist()
        for end in range(1, len(listed) + 1):
            # Very short samples are cheaper to pad than to launch for.
            if end == len(listed) or (listed[end] + 4) * BUCKET_RATIO < listed[start] + 4:
                found.append((samples[start:end], *self._rows_of(samples[start:end])))
                start = end
        return found

    @functools.cached_property
    def gaps(self) -> Tensor:
        return (self.owners == NOBODY).nonzero()[:, 0]

    @functools.cached_property
    def _counts(self) -> Tensor:
        return self.slots(torch.device("cpu")).bincount(minlength=self.batch + 1)[:-1]

    @functools.cached_property
    def _order(self) -> Tensor:
        return self.slots(torch.device("cpu")).argsort(stable=True)

    @functools.cached_property
    def _whole(self) -> tuple[Tensor, Tensor]:
        return self._rows_of(torch.arange(self.batch))

    def _rows_of(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        counts, starts = self._counts[samples], (self._counts.cumsum(0) - self._counts)[samples]
        steps = torch.arange(max(int(counts.max()), 1))
        places = (starts[:, None] + steps).clamp_(max=len(self._order) - 1)
        rows = self._order[places] if len(self._order) else places
        return rows, (steps >= counts[:, None]).flatten().nonzero()[:, 0]


def gather_rows(rows: Tensor, index: Tensor, padding: Tensor | None) -> Tensor:
    if not len(rows):
        return rows.new_zeros(*index.shape, *rows.shape[1:])
    gathered = rows.index_select(0, index.flatten().to(rows.device))
    if padding is not None and len(padding):
        gathered.index_fill_(0, padding.to(rows.device), 0)
    return gathered.view(*index.shape, *rows.shape[1:])


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


@dataclass(slots=True, eq=False)
class ParameterUse:
    """An op whose gradient for the `inputs` is a sum over the samples.

    They lie along `axis` of its output, which has `shape`: in order, changing every `width` rows;
    or as `segments` says, of the axes from `axis` to `last` taken as one; or it is all `owner`'s.
    """

    op: Vertex
    inputs: list[int]
    batch: int
    shape: Shape
    axis: int = 0
    last: int = 0
    width: int = 1
    segments: Segments | None = None
    owner: int | None = None
    has_gaps: bool = False
    joined: dict[str, Tensor] | None = None  # saved tensors of like ops, taken as one batch

    @staticmethod
    def of(
        op: Vertex, inputs: list[int], layout: Layout, batch: int, known: dict[Any, Segments]
    ) -> "ParameterUse | None":
        """`known` lets the uses with the same rows share their segments."""
        shape = op.shapes[0]
        use = ParameterUse(op, inputs, batch, shape)
        if shape == NESTED:
            return use
        if not layout.digits:
            use.owner = 0 if layout.owners is None else int(layout.owners)
            return use if shape and use.owner != NOBODY else None
        places = layout.places(shape)
        if layout.owners is not None and len(layout.digits) > 1:
            layout = in_order(layout, batch) or layout
            places = layout.places(shape)
        if places is None:
            return None
        use.axis, use.last, use.width = min(places).axis, max(places).axis, places[0].width
        if layout.owners is not None:
            rows = shape[use.axis : use.last + 1]
            row = math.prod(shape[use.last + 1 :])
            key = id(layout.owners), rows, tuple(stride // row for _, stride in layout.digits)
            if key not in known:
                owners = layout.owner_map(shape)
                sizes = (*[-1] * use.axis, *rows, *[-1] * (len(shape) - use.last - 1))
                known[key] = Segments(owners.expand(sizes).reshape(-1), batch)
            use.segments, use.has_gaps = known[key], layout.has_gaps
        return use

    def on_values(self, nested: Tensor) -> "ParameterUse":
        """The same use of a jagged tensor's flat values, [all rows, ...]."""
        values = nested.values()
        owners = torch.repeat_interleave(nested.offsets().diff(), output_size=len(values))  # type: ignore[attr-defined]
        segments = Segments(owners, self.batch)
        return ParameterUse(
            self.op, self.inputs, self.batch, tuple(values.shape), segments=segments
        )

    @property
    def has_a_row_each(self) -> bool:
        """Whether axis 0 of the output is the batch, in order."""
        is_in_order = self.segments is None and (self.owner is None or self.batch == 1)
        return is_in_order and self.axis == 0 and self.shape[0] == self.batch

    def setting(self, name: str) -> Any:
        return nodes.setting(self.op.node, name)

    def saved(self, name: str) -> Any:
        """A saved tensor, which stays available to the node itself."""
        if self.joined is not None:
            return self.joined[name]
        tensor = saved.peek(self.op.node, name)
        return tensor.values() if getattr(tensor, "is_nested", False) else tensor

    def by_sample(self, tensor: Tensor, axis: int | None = None) -> Tensor:
        """Add a leading sample axis to a tensor that has the output's rows along `axis`."""
        first = self.axis if axis is None else axis
        if self.owner is not None:
            if self.batch == 1:
                return tensor[None]
            padded = tensor.new_zeros(self.batch, *tensor.shape)
            padded[self.owner] = tensor
            return padded
        if self.segments is not None:
            rows = tensor.flatten(first, first + self.last - self.axis).movedim(first, 0)
            return self.segments.padded(rows).movedim(1, first + 1)
        if first == 0 and tensor.size(0) == self.batch * self.width:
            return tensor.view(self.batch, self.width, *tensor.shape[1:])
        parts = tensor.unflatten(first, (-1, self.batch, self.width))
        return parts.movedim(first + 1, 0).flatten(first + 1, first + 2)

    def row_owners(self) -> Tensor:
        """The sample of each index of the output's axis 0."""
        if self.segments is not None:
            return self.segments.owners
        rows = torch.arange(self.shape[0])
        return rows // self.width % self.batch if self.owner is None else rows.fill_(self.owner)

    def sum_rows(self, per_row: Tensor) -> Tensor:
        """Per-sample gradients from those of each index of the output's axis 0."""
        if self.segments is not None:
            return self.segments.sum(per_row)
        return per_row if self.has_a_row_each else self.by_sample(per_row).sum(1)
