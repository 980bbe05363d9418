"""What is known of a backward's samples before any analysis: the inputs, and the declarations."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ndsgd_kernels.clipping._torch.nodes import NESTED, Shape
from ndsgd_kernels.clipping.analysis.graph import Edge, Graph, Snapshot
from ndsgd_kernels.clipping.analysis.layout import ONLY_SAMPLE, Layout, from_owners
from ndsgd_kernels.clipping.analysis.nested import COMPONENTS
from ndsgd_kernels.clipping.recording.inputs import Input, Memory


@dataclass(frozen=True, slots=True)
class Source:
    """An input, by its place in the graph. Equal sources give equal plans."""

    place: int
    output: int
    name: str
    count: int | None  # of the samples, if the input states them
    owner_bytes: bytes | None
    owners: Tensor | None = field(compare=False)
    memory: Memory = field(compare=False)

    @staticmethod
    def of(given: Input, snapshot: Snapshot, stated_by: Input | None = None) -> "Source":
        stated = stated_by or given
        table = None if stated.owners is None else stated.owners.numpy().tobytes()
        node, output = given.value
        place = snapshot.place_of(node)
        return Source(place, output, given.name, stated.count, table, stated.owners, given.memory)

    def edge(self, graph: Graph) -> Edge:
        return graph.vertices[self.place], self.output

    def shape(self, graph: Graph) -> Shape:
        return graph.vertices[self.place].shapes[self.output]

    def length(self, graph: Graph, axis: int) -> int | None:
        """How many samples it has, if they lie along `axis` or it states them."""
        if self.count is not None:
            return self.count
        return self.shape(graph)[axis] if axis < len(self.shape(graph)) else None

    def layout(self, graph: Graph, axis: int, batch: int) -> Layout:
        shape = self.shape(graph)
        if batch == 1:
            return ONLY_SAMPLE
        if shape == NESTED:
            return COMPONENTS
        if self.owners is None:
            return Layout.along(shape, axis)
        sizes = (*self.owners.shape, *[1] * (len(shape) - self.owners.ndim))
        return from_owners(self.owners.view(sizes), shape, batch)


@dataclass(frozen=True, slots=True)
class CallInputs:
    sources: tuple[Source, ...]
    listed: int  # the length of the first argument, if that is a list of tensors


@dataclass(frozen=True, slots=True)
class Samples:
    calls: tuple[CallInputs, ...]
    outputs: tuple[tuple[int, int], ...]  # the place and output of each tensor that was returned
    declared: tuple[Source, ...]
    declared_count: int | None
    batch_dim: int | None

    @property
    def axis(self) -> int:
        return self.batch_dim or 0

    @property
    def sources(self) -> list[Source]:
        return [*self.declared, *(source for call in self.calls for source in call.sources)]


def declared_sources(
    declared: Sequence[Input], inputs: Sequence[Input], snapshot: Snapshot
) -> tuple[Source, ...]:
    """Each declaration, on the tensors of the graph that it is about.

    One that came after its forward finds them by their memory. One that the graph never met is left
    over from a forward without a backward, unless it is all there is: then it gives the count.
    """
    found = {}
    for each in declared:
        for given in (each, *(given for given in inputs if given.memory == each.memory)):
            if given is not each or snapshot.has(each.value[0]):
                found[given.value] = Source.of(given, snapshot, stated_by=each)
    return tuple(found.values()) or tuple(Source.of(each, snapshot) for each in declared[-1:])
