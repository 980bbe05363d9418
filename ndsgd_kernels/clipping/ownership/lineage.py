"""Sorts a graph's vertices by what they were computed from."""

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
        self._graph = graph
        self._behind: dict[Call, set[Vertex]] = {}
        for vertex in graph:
            if vertex.leaf is not None:
                if id(vertex.leaf) in names:
                    self.has_data[vertex] = False
                continue
            sources = [edge[0] for edge in vertex.inputs if edge and edge[0] in self.has_data]
            if not sources:
                continue
            call = call_of(vertex.node._sequence_nr())
            data = any(map(self.has_data.get, sources)) or self._meets_data(vertex, call)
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

    def _meets_data(self, vertex: Vertex, call: Call | None) -> bool:
        """Whether an op on parameters brings in data, as opposed to the constants of a penalty."""
        if vertex.kind in kinds.DATA_SHAPED:
            return True
        if len(vertex.inputs) == 1:
            return False
        operands = self.operands(vertex)
        shape = vertex.shapes[0]
        is_list = vertex.kind in ("Stack", "Cat") and len(shape) == 1
        if len(operands) == len(vertex.inputs) or is_list:
            return False
        if vertex.kind in ("MseLoss", "SmoothL1Loss", "HuberLoss", "Dist"):
            return False
        if vertex.kind not in kinds.ELEMENTWISE:
            return True
        if any(source.shapes[nr] != shape for _, source, nr in operands):
            return True
        # The constant has the parameter's shape. It may still be the batch, as in x + positions.
        if call is None or call.batch is None or call.batch.size not in shape[:2]:
            return False
        return call.batch.size == 1 or vertex in self._behind_outputs(call)

    def _behind_outputs(self, call: Call) -> set[Vertex]:
        """What the call's results were computed from, leaving out a loss that it returns."""
        if call not in self._behind:
            found = self._behind[call] = set()
            for vertex in reversed(self._graph):
                shapes = enumerate(vertex.shapes)
                number = vertex.node._sequence_nr()
                if vertex in found or any(s and (number, nr) in call.outputs for nr, s in shapes):
                    found.update([vertex], (edge[0] for edge in vertex.inputs if edge))
        return self._behind[call]
