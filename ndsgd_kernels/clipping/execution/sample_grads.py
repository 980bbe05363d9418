"""The forms in which a batch's gradients of one tensor are held. None is larger than its inputs."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ndsgd_kernels.clipping.analysis.use import Segments, gather_rows
from ndsgd_kernels.common.precision import accumulator, widest
from ndsgd_kernels.common.scaled_products import scale_samples
from ndsgd_kernels.ops.conv_sample_grads import conv_sample_grads
from ndsgd_kernels.ops.outer_squared_norms import outer_squared_norms
from ndsgd_kernels.ops.sample_squared_norms import sample_squared_norms
from ndsgd_kernels.ops.weighted_sum import weighted_sum
from ndsgd_kernels.ops.weighted_weight_grad import weighted_weight_grad

# Up to this many rows, all their inner products cost less than waiting for a GPU to sort them.
MOST_UNSORTED_ROWS = 512


class SampleGrads(Protocol):
    """Results have the elements of the tensor in order, but not always its shape."""

    def dense(self, samples: slice) -> Tensor:
        """The gradients of these samples, stacked."""

    def squared_norms(self) -> Tensor:
        """Each sample's squared norm, [B] in the device's widest dtype."""

    def weighted(self, weights: Tensor) -> Tensor:
        """Σ weights[i] · gradient i."""

    def compact(self) -> "SampleGrads":
        """The cheapest form to keep until the weights are known."""


Grads = dict[int, SampleGrads]  # by input of an op


def is_worth_forming(elements: int, x: Tensor, grad: Tensor) -> bool:
    """Per-sample gradients cost no more arithmetic than the batch's, and spare the Gram norm."""
    size = elements * accumulator(x.dtype).itemsize
    return size <= (x.numel() + grad.numel()) * x.itemsize


def oriented(piece: "Dense | Outer | Ragged", matrices: Tensor) -> Tensor:
    return matrices.mT if piece.flipped else matrices


@dataclass(slots=True)
class Dense:
    grads: Tensor  # [B, ...]
    known_norms: Tensor | None = None  # squared
    flipped: bool = False  # the last two axes are to be swapped

    def dense(self, samples: slice) -> Tensor:
        return oriented(self, self.grads[samples])

    def squared_norms(self) -> Tensor:
        return sample_squared_norms([self.grads]) if self.known_norms is None else self.known_norms

    def weighted(self, weights: Tensor) -> Tensor:
        return oriented(self, weighted_sum([self.grads], weights)[0])

    def compact(self) -> SampleGrads:
        return self


@dataclass(slots=True)
class Outer:
    """Sample b's gradient is Σ_t rows[b, t] ⊗ columns[b, t], or its transpose if `flipped`."""

    rows: Tensor  # [B, T, m]
    columns: Tensor  # [B, T, n]
    flipped: bool = False

    def dense(self, samples: slice) -> Tensor:
        return self.formed(samples).dense(slice(None))

    def squared_norms(self) -> Tensor:
        return outer_squared_norms(self.rows, self.columns)

    def weighted(self, weights: Tensor) -> Tensor:
        return oriented(self, weighted_weight_grad(self.rows, self.columns, weights))

    def compact(self) -> SampleGrads:
        batch, _, m = self.rows.shape
        elements = batch * m * self.columns.shape[2]
        return (
            self.formed(slice(None))
            if is_worth_forming(elements, self.rows, self.columns)
            else self
        )

    def formed(self, samples: slice) -> Dense:
        """As a convolution with one tap: one pass gives the norms too, whatever the TF32 flags."""
        x, grad = self.rows[samples].mT, self.columns[samples].mT
        grads, squares = conv_sample_grads(x, grad, [1], [1], [0], [1], 1)
        return Dense(grads[..., 0].mT, squares, self.flipped)


@dataclass(slots=True)
class Ragged:
    """An `Outer` whose samples have unequal numbers of rows."""

    rows: Tensor  # [R, m]
    columns: Tensor  # [R, n]
    segments: Segments
    flipped: bool = False

    def padded(self) -> Outer:
        rows, columns = map(self.segments.padded, (self.rows, self.columns))
        return Outer(rows, columns, self.flipped)

    def dense(self, samples: slice) -> Tensor:
        return self.padded().dense(samples)

    def squared_norms(self) -> Tensor:
        rows, columns, segments = self.rows, self.columns, self.segments
        wide = widest(rows.device)
        if not segments.owners.is_cpu and len(rows) <= MOST_UNSORTED_ROWS:
            a, b = rows.to(wide), columns.to(wide)
            is_same_sample = segments.owners[:, None] == segments.owners
            return segments.sum(((a @ a.T) * (b @ b.T) * is_same_sample).sum(1)).clamp(min=0)
        norms = rows.new_empty(segments.batch, dtype=wide)
        for samples, index, padding in segments.buckets:
            factors = gather_rows(rows, index, padding), gather_rows(columns, index, padding)
            norms[samples] = outer_squared_norms(*factors)
        return norms

    def weighted(self, weights: Tensor) -> Tensor:
        one_row_each = Outer(self.rows[:, None], self.columns[:, None], self.flipped)
        return one_row_each.weighted(self.segments.spread(weights))

    def compact(self) -> SampleGrads:
        return self


@dataclass(slots=True)
class Stacked:
    """A stack of matrices, each with the gradient of an `Outer`."""

    rows: Tensor  # [B, H, T, m]
    columns: Tensor  # [B, H, T, n]

    def dense(self, samples: slice) -> Tensor:
        rows, columns = self.rows[samples], self.columns[samples]
        grads = Outer(rows.flatten(0, 1), columns.flatten(0, 1)).dense(slice(None))
        return grads.unflatten(0, rows.shape[:2])

    def squared_norms(self) -> Tensor:
        each = outer_squared_norms(self.rows.flatten(0, 1), self.columns.flatten(0, 1))
        return each.view(len(self.rows), -1).sum(1)

    def weighted(self, weights: Tensor) -> Tensor:
        return torch.einsum("bhtm,bhtn->hmn", scale_samples(self.rows, weights), self.columns)

    def compact(self) -> SampleGrads:
        return self
