"""The forms in which a batch's gradients of one tensor are held. None is larger than its inputs."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ndsgd_kernels.ops.outer_squares import outer_squares
from ndsgd_kernels.ops.sample_squares import sample_squares
from ndsgd_kernels.ops.weighted_outer import weighted_outer
from ndsgd_kernels.ops.weighted_sum import weighted_sum


class SampleGrads(Protocol):
    """Results have the elements of the tensor in order, but not always its shape."""

    def dense(self, samples: slice) -> Tensor:
        """The gradients of these samples, stacked."""

    def squares(self) -> Tensor:
        """Each sample's squared norm, float64 [B]."""

    def weighted(self, weights: Tensor) -> Tensor:
        """Σ weights[i] · gradient i."""

    def compact(self) -> "SampleGrads":
        """The cheapest form to keep until the weights are known."""


def scale_samples(tensor: Tensor, weights: Tensor) -> Tensor:
    """Multiply in the weights' precision, where small weights do not underflow."""
    return (tensor * weights.view(-1, *[1] * (tensor.ndim - 1))).to(tensor.dtype)


@dataclass(slots=True)
class Dense:
    grads: Tensor  # [B, ...]
    known_squares: Tensor | None = None

    def dense(self, samples: slice) -> Tensor:
        return self.grads[samples]

    def squares(self) -> Tensor:
        return sample_squares([self.grads]) if self.known_squares is None else self.known_squares

    def weighted(self, weights: Tensor) -> Tensor:
        return weighted_sum([self.grads], weights)[0]

    def compact(self) -> SampleGrads:
        return self


@dataclass(slots=True)
class Outer:
    """Sample b's gradient is Σ_t rows[b, t] ⊗ columns[b, t], or its transpose if `flipped`."""

    rows: Tensor  # [B, T, m]
    columns: Tensor  # [B, T, n]
    flipped: bool = False

    def dense(self, samples: slice) -> Tensor:
        return self._oriented(torch.bmm(self.rows[samples].mT, self.columns[samples]))

    def squares(self) -> Tensor:
        return outer_squares(self.rows, self.columns)

    def weighted(self, weights: Tensor) -> Tensor:
        return self._oriented(weighted_outer(self.rows, self.columns, weights))

    def compact(self) -> SampleGrads:
        _, length, m = self.rows.shape
        n = self.columns.shape[2]
        return Dense(self.dense(slice(None))) if m * n <= length * (m + n) // 2 else self

    def _oriented(self, matrix: Tensor) -> Tensor:
        return matrix.mT if self.flipped else matrix
