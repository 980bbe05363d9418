"""`grouped_mm`, with which a mixture of experts multiplies each run of rows by its own matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ndsgd_kernels.clipping.ownership.layout import gather_rows
from ndsgd_kernels.clipping.rules.site import Grads, Site
from ndsgd_kernels.clipping.sample_grads import Outer, SampleGrads

KINDS = ("GroupedMm",)


@dataclass(slots=True)
class Routed:
    experts: list[tuple[Tensor, Tensor, Tensor]]  # each one's inputs, gradients and their owners
    batch: int

    def dense(self, samples: slice) -> Tensor:
        return torch.stack([self._by_sample(*each).dense(samples) for each in self.experts], 1)

    def squares(self) -> Tensor:
        return torch.stack([self._by_sample(*each).squares() for each in self.experts]).sum(0)

    def weighted(self, weights: Tensor) -> Tensor:
        # Summed in the order that models store experts in: [experts, out, in]. A row that is
        # nobody's has no gradient, so its weight does not matter.
        sums = [
            Outer(grad[:, None], x[:, None]).weighted(weights[owners])
            for x, grad, owners in self.experts
        ]
        return torch.stack(sums).mT

    def compact(self) -> SampleGrads:
        return self

    def _by_sample(self, x: Tensor, grad: Tensor, owners: Tensor) -> Outer:
        return Outer(gather_rows(x, owners, self.batch), gather_rows(grad, owners, self.batch))


def accepts(site: Site) -> bool:
    return site.inputs == [1] and len(site.shape) == 2 and len(site.vertex.input_shape(1)) == 3


def sample_grads(site: Site, grad: Tensor) -> Grads:
    ends = site.vertex.saved("offs").tolist()
    owners = site.layout.row_owners(len(grad), site.width, grad.device)
    x, grads, samples = (
        t.tensor_split(ends)[:-1] for t in (site.vertex.saved("self"), grad, owners)
    )
    return {1: Routed(list(zip(x, grads, samples, strict=True)), site.batch)}
