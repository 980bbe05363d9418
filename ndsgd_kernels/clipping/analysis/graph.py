"""A Python copy of the graph behind a loss: autograd's nodes, and the taped ops beside them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ndsgd_kernels.clipping._torch import nodes, saved
from ndsgd_kernels.clipping._torch.nodes import Node, Shape
from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.recording.marks import KEY, Marks, Value
from ndsgd_kernels.clipping.recording.taped_op import TapedOp

T = TypeVar("T")
Edge = tuple["Vertex", int]  # an op, and which of its outputs
Operand = tuple["Vertex", int]  # an op, and which of its inputs

# Larger indices are not worth a copy and a comparison in each step.
MOST_GUARDED_ELEMENTS = 1 << 16


class Snapshot:
    """One step's nodes in the order of a walk from the loss, and how they are wired.

    Each step pays for this, so it asks little of a node and builds no object for it.
    """

    def __init__(self, roots: Sequence[Node]) -> None:
        self.nodes: list[Node] = []
        self.wiring: list[int] = []  # for each node, its number of edges, then their ends
        self.has_stranger: set[int] = set()  # an operand that has no node
        self.marks: dict[int, Marks] = {}
        self._places: dict[Node, int] = {}
        for root in roots:
            self.place_of(root)
        self.reached = len(self.nodes)  # by the gradient; the tape leads to the rest
        leaf_type: Any = nodes.accumulator_type()
        self.leaves: dict[Node, Tensor] = {
            node: node.variable for node in self.nodes if type(node) is leaf_type
        }

    def read_marks(self) -> None:
        """Add the taped ops that the marks lead to, and the nodes behind those."""
        for place, node in enumerate(self.nodes):
            if type(node) is not TapedOp and (marks := node.metadata.get(KEY)) is not None:
                self.marks[place] = marks
                for taped, _ in marks.taped.values():
                    self.place_of(taped)

    def marks_signature(self) -> tuple[Any, ...]:
        places = self._places
        return tuple(
            (place, marks.is_hooked, *((n, places[op], k) for n, (op, k) in marks.taped.items()))
            for place, marks in self.marks.items()
        )

    def place_of(self, node: Node) -> int:
        if node not in self._places:
            self._extend(node)
        return self._places[node]

    def has(self, node: Node) -> bool:
        return node in self._places

    def _extend(self, start: Node) -> None:
        found, places, wiring = self.nodes, self._places, self.wiring
        done = places[start] = len(found)
        found.append(start)
        while done < len(found):
            edges = found[done].next_functions
            done += 1
            wiring.append(len(edges))
            for to, output in edges:
                if (place := places.get(to)) is None:
                    if to is None:
                        place = -1
                        self.has_stranger.add(done - 1)
                    else:
                        place = places[to] = len(found)
                        found.append(to)
                wiring += place, output


class Evidence:
    """What an analysis read from the nodes beyond their kinds, shapes and wiring.

    Its plan fits another step only if all of this reads the same there.
    """

    def __init__(self) -> None:
        self.reads: dict[tuple[int, Callable[..., Any], tuple[Any, ...]], Any] = {}
        self.settings: dict[tuple[int, str], Any] = {}  # most reads, kept for a quicker check
        self.is_complete = True  # False once something was used that cannot be compared cheaply

    def add(self, key: tuple[int, Callable[..., Any], tuple[Any, ...]], value: Any) -> None:
        if isinstance(value, Tensor):
            is_small = value.is_cpu and value.layout == torch.strided
            self.is_complete &= is_small and value.numel() <= MOST_GUARDED_ELEMENTS
            value = value.clone() if self.is_complete else None
        self.reads[key] = value

    def holds_for(self, found: list[Node]) -> bool:
        settings = [getattr(found[place], attribute, None) for place, attribute in self.settings]
        if settings != list(self.settings.values()):
            return False
        for (place, function, arguments), value in self.reads.items():
            now = function(found[place], *arguments)
            if isinstance(value, Tensor):
                if not (isinstance(now, Tensor) and now.is_cpu and torch.equal(now, value)):
                    return False
            elif isinstance(now, Tensor) or now != value:
                return False
        return True


class Vertex:
    """One op of the forward pass. `inputs` has None for an operand of unknown origin.

    A vertex outlives its step in a cached plan, and is then bound to the next step's node.
    """

    __slots__ = (
        *("evidence", "inputs", "is_hooked", "is_reached", "is_taped", "kind", "node", "place"),
        *("operand_shapes", "shapes", "taped"),
    )

    def __init__(self, place: int, node: Node, shapes: Sequence[Shape], evidence: Evidence) -> None:
        self.place, self.node, self.shapes, self.evidence = place, node, shapes, evidence
        self.is_taped = type(node) is TapedOp
        self.kind: str = node.kind if self.is_taped else nodes.kind_of(node.name())
        self.inputs: list[Edge | None] = []
        self.operand_shapes: Sequence[Shape | None] = ()
        self.taped: dict[int, Edge] = {}  # each output as the tape saw it, if it did
        self.is_reached = self.is_hooked = False

    @property
    def leaf(self) -> Tensor:
        return self.node.variable

    def source(self, index: int) -> Edge:
        edge = self.inputs[index]
        assert edge is not None
        return edge

    def input_shape(self, index: int) -> Shape:
        shape = self.operand_shapes[index]
        assert shape is not None
        return shape

    def input_edge(self, index: int) -> GradientEdge:
        vertex, output = self.source(index)
        return GradientEdge(vertex.node, output)

    def read(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(node, ...)`, for a decision that a cached plan will rest on."""
        value = function(self.node, *arguments)
        self.evidence.add((self.place, function, arguments), value)
        return value

    def setting(self, name: str) -> Any:
        """A saved argument that is not a tensor, for a decision of the analysis."""
        attribute = nodes.attribute_of(name)
        self.evidence.settings[self.place, attribute] = getattr(self.node, attribute, None)
        return nodes.setting(self.node, name)

    def values(self, name: str) -> Tensor:
        """A saved index or mask, for a decision of the analysis."""
        return self.read(saved.peek, name)

    def run(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradient of each input. Call it between backward passes; it frees nothing."""
        results = nodes.run(self.node, grads)
        return [
            None if shape is None or grad is None else grad.to_dense().sum_to_size(shape)
            for shape, grad in zip(self.operand_shapes, results, strict=True)
        ]


class Graph:
    def __init__(self, snapshot: Snapshot) -> None:
        self.evidence, shapes = Evidence(), shapes_of(snapshot)
        self.vertices = [
            Vertex(place, node, each, self.evidence)
            for place, (node, each) in enumerate(zip(snapshot.nodes, shapes, strict=True))
        ]
        self.root = self.vertices[0]
        wiring = iter(snapshot.wiring)
        for vertex in self.vertices:
            ends = [(next(wiring), next(wiring)) for _ in range(next(wiring))]
            vertex.inputs = [None if to < 0 else (self.vertices[to], nr) for to, nr in ends]
            vertex.is_reached = vertex.place < snapshot.reached
            if vertex.is_taped:
                vertex.operand_shapes = vertex.node.operand_shapes
            else:
                vertex.operand_shapes = [None if to < 0 else shapes[to][nr] for to, nr in ends]
        for place, marks in snapshot.marks.items():
            vertex = self.vertices[place]
            vertex.taped = {nr: self.edge(snapshot, value) for nr, value in marks.taped.items()}
            vertex.is_hooked = marks.is_hooked
        self.order = _inputs_first(self.vertices)

    def edge(self, snapshot: Snapshot, value: Value) -> Edge:
        return self.vertices[snapshot.place_of(value[0])], value[1]

    def bind(self, found: Sequence[Node | None]) -> None:
        for vertex, node in zip(self.vertices, found, strict=True):
            vertex.node = node

    def unbind(self) -> None:
        """Let go of the step's nodes, and so of its tensors."""
        for vertex in self.vertices:
            vertex.node = None


def shapes_of(snapshot: Snapshot) -> list[tuple[Shape, ...]]:
    """The shapes of each node's outputs."""
    return [
        node.shapes if type(node) is TapedOp else nodes.output_shapes(node)
        for node in snapshot.nodes
    ]


def signature_of(snapshot: Snapshot) -> Hashable:
    """Equal for two graphs only if their ops, wiring and shapes are.

    A node's shape costs more to read than all else about it, so one that follows from the shapes
    of the node's inputs is left out.
    """
    types = tuple(map(type, snapshot.nodes))
    shapes: list[Any] = [leaf.shape for leaf in snapshot.leaves.values()]
    has_stranger, leaf_type = snapshot.has_stranger, nodes.accumulator_type()
    for place, (node, node_type) in enumerate(zip(snapshot.nodes, types, strict=True)):
        if node_type is TapedOp:
            shapes += node.kind, node.operand_shapes, node.shapes
        elif node_type is not leaf_type and (place in has_stranger or not _follows(node_type)):
            shapes += node.name(), nodes.output_shapes(node)
    return types, tuple(snapshot.wiring), tuple(shapes), snapshot.marks_signature()


@functools.cache
def _follows(node_type: type) -> bool:
    return nodes.kind_of(node_type.__name__) in kinds.SHAPED_BY_INPUTS


def sources_of(vertex: Vertex) -> list[Vertex]:
    """The vertices that this one was computed from, by either record."""
    found = [edge[0] for edge in vertex.inputs if edge]
    return found + [taped for taped, _ in vertex.taped.values()] if vertex.taped else found


def _inputs_first(vertices: list[Vertex]) -> list[Vertex]:
    order: dict[Vertex, None] = {}
    stack = [(vertex, False) for vertex in reversed(vertices)]
    while stack:
        vertex, is_ready = stack.pop()
        if is_ready:
            order[vertex] = None
        elif vertex not in order:
            stack.append((vertex, True))
            stack += [(source, False) for source in sources_of(vertex)]
    return list(order)


def is_leaf(vertex: Vertex) -> bool:
    return vertex.kind == kinds.LEAF
