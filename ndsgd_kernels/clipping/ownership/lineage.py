"""Sorts a graph's vertices by what they were computed from."""

import math
from collections.abc import Callable

from ndsgd_kernels.clipping.forward import Call
from ndsgd_kernels.clipping.graph import Vertex
from ndsgd_kernels.clipping.ownership import kinds


class Lineage:
    """The part of a graph that leads to clipped parameters."""

    def __init__(
        self, graph: list[Vertex], names: dict[int, str], call_of: Callable[[int], Call | None]
    ) -> None:
        self.names = names  # of the clipped parameters, by id
        self.has_data: dict[Vertex, bool] = {}  # False: from parameters alone; inputs come first
        self.after_call: set[Vertex] = set()  # made in a forward call, or from its results
        self.calls: set[Call] = set()
        self.uses_a_result = False
        # Parameters combined with a constant of their own shape, which may be a mask or the batch.
        self._doubtful: set[Vertex] = set()
        for vertex in graph:
            if vertex.leaf is not None:
                if id(vertex.leaf) in names:
                    self.has_data[vertex] = False
                continue
            sources = [edge[0] for edge in vertex.inputs if edge and edge[0] in self.has_data]
            if not sources:
                continue
            call = call_of(vertex.node._sequence_nr())
            data = any(map(self.has_data.get, sources)) or self._meets_data(vertex)
            if call is not None and not data:
                data = self._acts_as_data(vertex, sources, call)
            self.has_data[vertex] = data
            if data and call is not None:
                self.calls.add(call)
            if data and (call is not None or not self.after_call.isdisjoint(sources)):
                self.after_call.add(vertex)

    def operands(self, vertex: Vertex) -> list[tuple[int, Vertex, int]]:
        """The index, vertex and output of each input that leads to a clipped parameter."""
        known = self.has_data
        return [(i, *edge) for i, edge in enumerate(vertex.inputs) if edge and edge[0] in known]

    def parameter_behind(self, vertex: Vertex) -> str:
        """The name of a parameter that this vertex uses, for messages."""
        while vertex.leaf is None:
            sources = [source for _, source, _ in self.operands(vertex)]
            vertex = min(sources, key=self.has_data.__getitem__)
        return self.names[id(vertex.leaf)]

    def _meets_data(self, vertex: Vertex) -> bool:
        """Whether an op on parameters brings in data, as opposed to the constants of a penalty."""
        if vertex.kind in kinds.DATA_SHAPED:
            return True
        if len(vertex.inputs) == 1 or vertex.kind in kinds.DISTANCES:
            return False
        operands, shape = self.operands(vertex), vertex.shapes[0]
        is_list = vertex.kind in ("Stack", "Cat") and len(shape) == 1
        if len(operands) == len(vertex.inputs) or is_list:
            return False
        if vertex.kind not in kinds.ELEMENTWISE:
            return True
        return math.prod(shape) > 1 and any(
            source.shapes[nr] != shape for _, source, nr in operands
        )

    def _acts_as_data(self, vertex: Vertex, sources: list[Vertex], call: Call) -> bool:
        """A doubtful value is data once it goes through a layer, or comes out as the result."""
        is_result = (vertex.node._sequence_nr(), 0) in call.outputs
        self.uses_a_result |= is_result
        batch = call.batch and call.batch.size
        if _takes_a_constant(vertex) or (vertex.kind == "Stack" and len(vertex.inputs) == batch):
            self._doubtful.add(vertex)
        elif not self._doubtful.isdisjoint(sources):
            self._doubtful.add(vertex)
            if vertex.kind in kinds.LAYERS:
                return True
        return is_result and vertex in self._doubtful and vertex.shapes[0][:1] == [batch]


def _takes_a_constant(vertex: Vertex) -> bool:
    if vertex.kind in ("Mul", "Div") and vertex.inputs[1:] == [None]:
        factor = vertex.node._raw_saved_other.data
        return getattr(factor, "ndim", 1) > 0
    return None in vertex.inputs and bool(vertex.shapes[0])
