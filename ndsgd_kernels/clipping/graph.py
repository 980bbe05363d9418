"""A Python copy of the autograd graph behind a loss, and direct access to its nodes."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from ndsgd_kernels.clipping import saved

_ACCUMULATOR = torch._C._functions.AccumulateGrad

Shape = list[int]
Edge = tuple["Vertex", int]  # a node, and which of its forward outputs


@functools.cache
def _kind(name: str) -> str:
    """'AddmmBackward0' gives 'Addmm'. A user's Function has no digit, and keeps its suffix."""
    return re.sub(r"^torch::autograd::|Backward\d$", "", name)


def signed(saved: int) -> int:
    """Nodes return a negative axis or index as an unsigned 64-bit number."""
    return saved - 2**64 if saved >= 2**63 else saved


class Vertex:
    """One op of the forward pass. `inputs` has None for an operand that takes no gradient."""

    __slots__ = ("inputs", "kind", "leaf", "node", "shapes")

    def __init__(self, node: Any) -> None:
        self.node = node
        self.kind = _kind(node.name())
        self.shapes: list[Shape] = [output.shape for output in node._input_metadata]
        self.leaf: Tensor | None = node.variable if type(node) is _ACCUMULATOR else None
        self.inputs: list[Edge | None] = []

    def source(self, index: int) -> Edge:
        edge = self.inputs[index]
        assert edge is not None
        return edge

    def input_shape(self, index: int) -> Shape:
        vertex, output = self.source(index)
        return vertex.shapes[output]

    def input_edge(self, index: int) -> GradientEdge:
        vertex, output = self.source(index)
        return GradientEdge(vertex.node, output)

    def setting(self, name: str) -> Any:
        """A saved argument that is not a tensor."""
        return getattr(self.node, f"_saved_{name}")

    def saved(self, name: str) -> Tensor:
        """A saved tensor, which stays available to the node itself."""
        return saved.peek(self.node, name)

    @property
    def is_python(self) -> bool:
        return isinstance(self.node, BackwardCFunction)

    def run(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradient of each input. Call it between backward passes; it frees nothing."""
        with saved.revisiting([self.node]):
            results = self._run_python(grads) if self.is_python else _as_tuple(self.node(*grads))
        return [
            None if edge is None or grad is None else _unbroadcast(grad, self.input_shape(index))
            for index, (edge, grad) in enumerate(zip(self.inputs, results, strict=True))
        ]

    def _run_python(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        filled = [
            torch.zeros(like.shape, dtype=like.dtype, device=like.device) if grad is None else grad
            for grad, like in zip(grads, self.node._input_metadata, strict=True)
        ]
        results = _as_tuple(self.node.apply(*filled))
        # `backward` answers for every argument, the graph has edges for tensors only.
        needed = (r for r, need in zip(results, self.node.needs_input_grad, strict=False) if need)
        return [None if edge is None else next(needed) for edge in self.inputs]


def _as_tuple(results: Any) -> tuple[Tensor | None, ...]:
    return results if isinstance(results, tuple) else (results,)


def _unbroadcast(grad: Tensor, shape: Shape) -> Tensor:
    return grad.to_dense().sum_to_size(shape)


def leaves_behind(roots: Iterable[Any]) -> dict[Any, Tensor]:
    """The leaves that the root nodes reach, by their nodes. It asks nothing else of a graph."""
    nodes = list(roots)
    seen = {None, *nodes}
    for node in nodes:
        for to, _ in node.next_functions:
            if to not in seen:
                seen.add(to)
                nodes.append(to)
    return {node: node.variable for node in nodes if type(node) is _ACCUMULATOR}


def walk(roots: Iterable[Any]) -> list[Vertex]:
    """Every vertex behind the root nodes, each after all of its inputs."""
    vertices: dict[Any, Vertex] = {}
    stack: list[tuple[Any, Any]] = [(root, None) for root in roots]
    while stack:
        node, edges = stack.pop()
        if edges is not None:
            vertex = vertices[node] = Vertex(node)
            vertex.inputs = [None if to is None else (vertices[to], nr) for to, nr in edges]
        elif node not in vertices:
            edges = node.next_functions
            stack.append((node, edges))
            stack += [(to, None) for to, _ in edges if to is not None]
    return list(vertices.values())
