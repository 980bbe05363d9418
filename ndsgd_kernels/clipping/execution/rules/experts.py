"""`grouped_mm`, with which a mixture of experts multiplies each run of rows by its own matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ndsgd_kernels.clipping.analysis.use import ParameterUse, Segments
from ndsgd_kernels.clipping.execution.sample_grads import Grads, Ragged, SampleGrads

KINDS = ("GroupedMm",)


@dataclass(slots=True)
class Routed:
    experts: list[Ragged]  # each as [out, in], the order that models store them in

    def dense(self, samples: slice) -> Tensor:
        return torch.stack([each.dense(samples) for each in self.experts], 1).mT

    def squared_norms(self) -> Tensor:
        return torch.stack([each.squared_norms() for each in self.experts]).sum(0)

    def weighted(self, weights: Tensor) -> Tensor:
        return torch.stack([each.weighted(weights) for each in self.experts]).mT

    def compact(self) -> SampleGrads:
        return self


def accepts(use: ParameterUse) -> bool:
    return use.inputs == [1] and len(use.shape) == 2 and len(use.op.input_shape(1)) == 3


def sample_grads(use: ParameterUse, grad: Tensor) -> Grads:
    ends = use.saved("offs").tolist()
    parts = (each.tensor_split(ends)[:-1] for each in (grad, use.saved("self"), use.row_owners()))
    experts = zip(*parts, strict=True)
    return {1: Routed([Ragged(g, x, Segments(owners, use.batch)) for g, x, owners in experts])}
