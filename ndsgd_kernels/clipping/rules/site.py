from dataclasses import dataclass

from torch import Tensor

from ndsgd_kernels.clipping.graph import Shape, Vertex
from ndsgd_kernels.clipping.ownership.layout import Layout
from ndsgd_kernels.clipping.sample_grads import Dense, SampleGrads

Grads = dict[int, SampleGrads]  # by input of the op


@dataclass(slots=True)
class Site:
    """An op whose gradient for the `inputs` is a sum over samples, which lie along `axis`."""

    vertex: Vertex
    inputs: list[int]
    layout: Layout
    axis: int
    width: int
    batch: int

    @property
    def shape(self) -> Shape:
        return self.vertex.shapes[0]

    @property
    def has_a_row_each(self) -> bool:
        """Whether axis 0 of the output is the batch, in order."""
        return self.axis == 0 and self.layout.owners is None and self.shape[0] == self.batch

    def by_sample(self, tensor: Tensor, axis: int | None = None) -> Tensor:
        """Add a leading sample axis to a tensor that has the output's rows along `axis`."""
        axis = self.axis if axis is None else axis
        return self.layout.by_sample(tensor, axis, self.width, self.batch)

    def sum_rows(self, per_row: Tensor) -> Dense:
        """Per-sample gradients from those of each index of the output's axis 0."""
        return Dense(per_row if self.has_a_row_each else self.by_sample(per_row).sum(1))
