from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.autograd.graph import GradientEdge

from ndsgd_kernels.clipping.analysis.graph import Snapshot


@dataclass
class Request:
    """A call of `backward()` on a scalar loss, as one clipper is to carry it out."""

    loss: Tensor
    grad: Tensor
    snapshot: Snapshot
    names: dict[int, str]  # the parameters to clip, by id
    others: list[Tensor | GradientEdge]  # what gets its ordinary gradient
    retain_graph: bool

    @cached_property
    def leaves(self) -> dict[int, Tensor]:
        found = self.snapshot.leaves.values()
        return {id(leaf): leaf for leaf in found if id(leaf) in self.names}
