"""Sorts a graph's vertices by what they were computed from: parameters, data, or both."""

import math

from ndsgd_kernels.clipping._torch import saved
from ndsgd_kernels.clipping._torch.nodes import Node, Shape
from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.analysis.graph import Graph, Vertex, is_leaf, sources_of

Operands = list[tuple[int, Vertex, int]]  # the index, vertex and output of some of an op's inputs

_DISTANCES = {"MseLoss": "target", "SmoothL1Loss": "target", "HuberLoss": "target", "Dist": "other"}


class Dependence:
    """The part of a graph that leads to clipped parameters, and where in it there is data.

    The tape shows what came from the model's inputs. Any other tensor without a gradient is a
    stranger: it counts as data if the op treats it as a batch, as `x @ weight` does, and as a
    constant if it has a parameter's own shape, as in `(weight - old).square()`.
    """

    def __init__(self, graph: Graph, names: dict[int, str], inputs: set[Vertex]) -> None:
        self.names: dict[Vertex, str] = {}  # of the clipped parameters
        self.operands: dict[Vertex, Operands] = {}  # that lead to one; inputs come first
        self.with_data: set[Vertex] = set()
        observed = set(inputs)
        for vertex in graph.order:
            if vertex.kind == kinds.INPUT or not observed.isdisjoint(sources_of(vertex)):
                observed.add(vertex)
            if not vertex.is_reached:
                continue
            if is_leaf(vertex):
                if name := names.get(id(vertex.leaf)):
                    self.names[vertex], self.operands[vertex] = name, []
                continue
            edges = enumerate(vertex.inputs)
            if operands := [(i, *edge) for i, edge in edges if edge and edge[0] in self.operands]:
                self.operands[vertex] = operands
                has_data = vertex in observed or any(s in self.with_data for _, s, _ in operands)
                if has_data or _meets_a_batch(vertex, operands):
                    self.with_data.add(vertex)
        self.observed = observed  # computed from an input of the model

    def parameter_behind(self, vertex: Vertex) -> str:
        """The name of a parameter that this vertex uses, for messages."""
        while not is_leaf(vertex):
            sources = [source for _, source, _ in self.operands[vertex]]
            vertex = min(sources, key=self.with_data.__contains__)
        return self.names[vertex]

    def before_layers(self) -> set[Vertex]:
        """All that a layer was computed from, which labels that only the loss reads are not."""
        found = {
            op
            for op, operands in self.operands.items()
            if op in self.with_data and math.prod(op.shapes[0]) != 1
            if op.kind in kinds.LAYERS
            or any(source not in self.observed for _, source, _ in operands)
        }
        stack = list(found)
        while stack:
            fresh = [source for source in sources_of(stack.pop()) if source not in found]
            found.update(fresh)
            stack += fresh
        return found

    def behind(self, last: Vertex) -> list[Vertex]:
        """The vertex, and all between it and the parameters."""
        found = {last: None}
        stack = [last]
        while stack:
            for _, source, _ in self.operands[stack.pop()]:
                if source not in found:
                    found[source] = None
                    stack.append(source)
        return list(found)

    def stranger_shapes(self, op: Vertex) -> list[Shape]:
        """The shape of a constant that an op on parameters alone takes, which might be data."""
        if op.kind in _DISTANCES and op.inputs[1:] == [None]:
            return [op.read(_saved_shape, _DISTANCES[op.kind])]
        if op.kind in ("Mul", "Div") and op.inputs[1:] == [None]:
            return [op.read(_saved_shape, "other")]
        return [op.shapes[0]] if None in op.inputs else []


def _saved_shape(node: Node, name: str) -> Shape:
    return tuple(getattr(saved.peek(node, name), "shape", ()))


def _meets_a_batch(op: Vertex, operands: Operands) -> bool:
    """Whether an op on parameters alone treats a stranger as a batch."""
    if op.kind in kinds.DATA_SHAPED:
        return True
    if op.kind == "Stack" and op.shapes[0][1:] and all(s.kind == "Select" for _, s, _ in operands):
        return True  # rows of a table, picked in Python
    if len(operands) == len(op.inputs):
        return False
    shape = op.shapes[0]
    if op.kind in _DISTANCES:
        name = "self" if op.inputs[0] is None else _DISTANCES[op.kind]
        return math.prod(op.read(_saved_shape, name)) > math.prod(op.input_shape(operands[0][0]))
    if op.kind in kinds.JOINS and len(shape) == 1:  # a list of penalties, or of flat parameters
        return False
    if op.kind not in kinds.ELEMENTWISE:
        return True
    return math.prod(shape) > 1 and any(source.shapes[n] != shape for _, source, n in operands)
