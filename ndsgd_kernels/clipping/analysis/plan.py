"""Decides, before any gradient flows, how each parameter's per-sample norm will be found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ndsgd_kernels.clipping._torch import nodes, saved
from ndsgd_kernels.clipping.analysis import kinds, refusals
from ndsgd_kernels.clipping.analysis.dependence import Dependence
from ndsgd_kernels.clipping.analysis.graph import Edge, Graph, Operand, Vertex, is_leaf
from ndsgd_kernels.clipping.analysis.penalties import check_penalties
from ndsgd_kernels.clipping.analysis.readings import Reader
from ndsgd_kernels.clipping.analysis.samples import Samples
from ndsgd_kernels.clipping.analysis.trace import Trace
from ndsgd_kernels.clipping.analysis.use import ParameterUse, Segments
from ndsgd_kernels.clipping.errors import ClippingError

# Their backward moves elements or pads them with zeros, so it keeps a norm. The parts of one
# split are disjoint, so their squared norms add.
KEEP_NORMS = kinds.RESHAPES | kinds.PERMUTES | kinds.PARTS


class Rule(Protocol):
    __name__: str

    def accepts(self, use: ParameterUse) -> bool: ...


@dataclass(eq=False)
class SharedSubgraph:
    """Parameters whose gradient has several sources, or passes through further arithmetic."""

    operands: list[Operand] = field(default_factory=list)  # through which the samples reach it
    vertices: list[Vertex] = field(default_factory=list)
    shortcut: Any = None  # a way to the norms that needs no per-sample gradient, if one is known

    @property
    def leaves(self) -> list[Vertex]:
        return list(filter(is_leaf, self.vertices))

    @property
    def is_one_matrix(self) -> bool:
        """Whether every use takes the same parameter, at most transposed and cast."""
        plain = ("T", "ToCopy", kinds.LEAF)
        return all(vertex.kind in plain and not vertex.is_hooked for vertex in self.vertices)


@dataclass(frozen=True)
class Analysis:
    graph: Graph
    has_data: bool  # False for a penalty on its own
    plan: "Plan | None"  # None if there is nothing to clip
    collectives: tuple[Vertex, ...] = ()  # of an empty batch, which the other ranks wait in


def analyse(
    graph: Graph,
    names: dict[int, str],
    samples: Samples,
    rules: Mapping[str, Rule],
    defers_checks: bool = True,
) -> Analysis:
    """From a graph and its samples to a plan. `names` has the clipped parameters, by id."""
    dependence = Dependence(graph, names, {source.edge(graph)[0] for source in samples.sources})
    is_stated_penalty = samples.declared_count == 0 and graph.root not in dependence.observed
    if graph.root not in dependence.with_data or is_stated_penalty:
        if samples.outputs and samples.declared_count != 0:
            name = dependence.parameter_behind(graph.root)
            raise refusals.outside_the_forward(name, is_declared=False)
        return Analysis(graph, False, None)
    if (trace := Reader(graph, dependence, samples, defers_checks).settle()) is None:
        synced = (op for op in dependence.operands if op.kind == kinds.SYNC_BATCH_NORM)
        return Analysis(graph, True, None, tuple(synced))
    check_penalties(graph, samples, trace)
    return Analysis(graph, True, Plan(trace, rules))


class Plan:
    def __init__(self, trace: Trace, rules: Mapping[str, Rule]) -> None:
        self.trace, self.batch, self.names = trace, trace.batch, trace.dependence.names
        self.uses: list[tuple[ParameterUse, Any]] = []  # each with its rule
        self.replayed: dict[Vertex, list[int]] = {}  # ops that take the general rule
        self.shared_boundary = [
            edge for edge in trace.loss.boundary if edge.op.source(edge.index)[0] in trace.shared
        ]
        self.direct: dict[Operand, Vertex] = {}  # operands whose norm is their parameter's own
        self.subgraphs: list[SharedSubgraph] = []
        self._subgraph_of: dict[Vertex, SharedSubgraph] = {}
        self._segments: dict[Any, Segments] = {}

        for op in trace.shared:
            if op.kind == kinds.SYNC_BATCH_NORM:
                raise ClippingError(
                    f"{trace.dependence.parameter_behind(op)} would take one backward for each "
                    "sample through SyncBatchNorm, which the ranks cannot do in step. Use BatchNorm"
                )
        for op in trace.layouts:
            inputs = [i for i, source, _ in trace.dependence.operands[op] if source in trace.shared]
            if inputs := trace.loss.scales.get(op, inputs):
                self._add_use(op, inputs, rules.get(op.kind))
        for edge in self.shared_boundary:
            self._share([(edge.op, edge.index)])
        # A checkpoint is put around all blocks or none, so two ops speak for the rest.
        ops = [use.op for use, _ in self.uses if saved.is_checkpointed(use.op.node)]
        self.is_checkpointed = bool(ops)
        for op in ops[:1] or [use.op for use, _ in self.uses[len(self.uses) // 2 :][:1]]:
            op.read(saved.is_checkpointed)
        casts = (vertex for vertex in trace.shared if vertex.kind == "ToCopy")
        half = next((v for v in casts if v.read(nodes.output_dtype) == torch.float16), None)
        self.cast_to_float16 = half and trace.dependence.parameter_behind(half)

    def needs_second_pass(self, spare_elements: int) -> bool:
        """Whether the update takes a backward of the re-weighted loss, not the kept gradients."""
        known = self.trace.dependence.operands
        if self.trace.is_coupled or self.replayed or self.shared_boundary:
            return True
        # The first pass runs such a vertex for an unclipped leaf's sake, and would free it.
        if any(e and e[0] not in known for vertex in self._subgraph_of for e in vertex.inputs):
            return True
        if not self.is_checkpointed:
            return False
        # Keeping every layer's tensors would undo what a checkpoint is for, unless they are few.
        is_recomputed = any(saved.is_checkpointed(vertex.node) for vertex in self.trace.shared)
        return is_recomputed or sum(self._kept(use) for use, _ in self.uses) > spare_elements

    def _kept(self, use: ParameterUse) -> int:
        """About how many elements a use keeps between the passes."""
        shapes = [use.op.input_shape(index) for index in use.inputs]
        rows = math.prod(use.shape[:-1])
        factors = math.prod(use.shape) + rows * max(max(shape, default=1) for shape in shapes)
        return min(self.batch * sum(map(math.prod, shapes)), factors)

    def rules(self) -> dict[str, str]:
        """The rules behind each parameter's norm, by its name."""
        rule_of = {use.op: rule.__name__.rpartition(".")[2] for use, rule in self.uses}
        report = {self.names[leaf]: rule_of[op] for (op, _), leaf in self.direct.items()}
        for subgraph in self.subgraphs:
            rules = {rule_of.get(op) or f"general ({op.kind})" for op, _ in subgraph.operands}
            how = "tied" if len(subgraph.operands) > 1 else "derived"
            how = getattr(subgraph.shortcut, "name", how)
            text = " + ".join(sorted(rules))
            text = text if "general" in text else f"{text}, {how}"
            report |= {self.names[leaf]: text for leaf in subgraph.leaves}
        return report

    def _add_use(self, op: Vertex, inputs: list[int], rule: Rule | None) -> None:
        trace, layouts = self.trace, self.trace.layouts[op]
        if rule and list(layouts) == [0] and trace.summed.get(op) == inputs:
            use = ParameterUse.of(op, inputs, layouts[0], self.batch, self._segments)
            if use and rule.accepts(use):
                self.uses.append((use, rule))
                for index in inputs:
                    if leaf := self._sole_leaf(op.source(index)):
                        self.direct[op, index] = leaf
                    else:
                        self._share([(op, index)])
                return
        if op in trace.loss.scales or nodes.NESTED in op.shapes:
            raise ClippingError(
                f"{trace.dependence.parameter_behind(op)} is used by {op.kind} on a nested tensor "
                "or a matrix of pairs, which has no rule. Pad the batch, or list it in exclude"
            )
        self.replayed[op] = inputs
        self._share([(op, index) for index in inputs])

    def _sole_leaf(self, edge: Edge) -> Vertex | None:
        while self.trace.uses[edge] == 1:
            vertex = edge[0]
            if is_leaf(vertex):
                return vertex
            # Gemma's norms scale by 1 + weight.
            is_shifted = vertex.kind in ("Add", "Sub") and vertex.inputs[1:] == [None]
            is_shifted = is_shifted and vertex.operand_shapes[0] == vertex.shapes[0]
            if not (vertex.kind in KEEP_NORMS or is_shifted) or vertex.is_hooked:
                break
            edge = vertex.source(0)
        return None

    def _share(self, operands: list[Operand]) -> None:
        """Put what lies behind these operands, and any subgraph that it meets, in one subgraph."""
        fresh: dict[Vertex, None] = {}
        met: dict[SharedSubgraph, None] = {}
        stack = [op.source(index)[0] for op, index in operands]
        while stack:
            vertex = stack.pop()
            if vertex in self._subgraph_of:
                met[self._subgraph_of[vertex]] = None
            elif vertex not in fresh:
                fresh[vertex] = None
                stack += [source for _, source, _ in self.trace.dependence.operands[vertex]]
        subgraph, *others = met or [SharedSubgraph()]
        if not met:
            self.subgraphs.append(subgraph)
        for other in others:
            self.subgraphs.remove(other)
            subgraph.operands += other.operands
            fresh |= dict.fromkeys(other.vertices)
        subgraph.operands += operands
        subgraph.vertices += fresh
        self._subgraph_of |= dict.fromkeys(fresh, subgraph)
