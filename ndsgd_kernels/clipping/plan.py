"""Decides, before any gradient flows, how each parameter's per-sample norm will be found."""

from dataclasses import dataclass, field
from types import ModuleType

import torch

from ndsgd_kernels.clipping import saved
from ndsgd_kernels.clipping.graph import Edge, Vertex
from ndsgd_kernels.clipping.ownership import kinds
from ndsgd_kernels.clipping.ownership.head import Cut
from ndsgd_kernels.clipping.ownership.trace import Trace
from ndsgd_kernels.clipping.rules import FAST_RULES
from ndsgd_kernels.clipping.rules.site import Site

# Their backward moves elements or pads them with zeros, so it keeps a norm. The parts of one
# split are disjoint, so their squared norms add.
_KEEP_NORMS = kinds.RESHAPES | kinds.PERMUTES | kinds.PARTS

Use = tuple[Vertex, int]  # an op and one of its inputs


@dataclass(eq=False)
class Tangle:
    """Parameters whose gradient has several sources, or passes through further arithmetic."""

    uses: list[Use] = field(default_factory=list)
    vertices: list[Vertex] = field(default_factory=list)

    @property
    def leaves(self) -> list[Vertex]:
        return [vertex for vertex in self.vertices if vertex.leaf is not None]

    @property
    def is_one_matrix(self) -> bool:
        """Whether every use takes the same parameter, at most transposed and cast."""
        return all(vertex.kind in ("T", "ToCopy", "AccumulateGrad") for vertex in self.vertices)


class Plan:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.sites: list[tuple[Site, ModuleType]] = []
        self.replayed: dict[Vertex, list[int]] = {}  # ops that take the general rule
        self.shared_cuts: list[Cut] = [
            c for c in trace.head.cuts if c.vertex.source(c.index)[0] in trace.shared
        ]
        self.direct: dict[Use, Vertex] = {}  # uses whose norm is their parameter's own
        self.tangles: list[Tangle] = []
        self._tangle_of: dict[Vertex, Tangle] = {}

        for vertex in trace.layouts:
            edges = enumerate(vertex.inputs)
            if inputs := [index for index, edge in edges if edge and edge[0] in trace.shared]:
                self._add_site(vertex, inputs)
        for cut in self.shared_cuts:
            self._entangle([(cut.vertex, cut.index)])

    @property
    def needs_second_pass(self) -> bool:
        """Whether the update takes a backward of the re-weighted loss, not the kept gradients."""
        known = self.trace.lineage.has_data
        return bool(
            self.trace.coupled
            or self.replayed
            or self.shared_cuts
            or any(saved.is_checkpointed(site.vertex.node) for site, _ in self.sites)
            # The first pass runs such a vertex for an unclipped leaf's sake, and would free it.
            or any(e and e[0] not in known for vertex in self._tangle_of for e in vertex.inputs)
        )

    def autocast_to_float16(self) -> str | None:
        """The name of a wider parameter that is cast to float16, if there is one."""
        for vertex in self.trace.shared:
            if vertex.kind == "ToCopy" and vertex.node._input_metadata[0].dtype == torch.float16:
                return self.trace.lineage.parameter_behind(vertex)
        return None

    def rules(self) -> dict[str, str]:
        """The rules behind each parameter's norm, by its name."""
        rule_of = {site.vertex: rule.__name__.rpartition(".")[2] for site, rule in self.sites}
        names = self.trace.lineage.names
        report = {names[id(leaf.leaf)]: rule_of[use[0]] for use, leaf in self.direct.items()}
        for tangle in self.tangles:
            rules = {rule_of.get(op) or f"general ({op.kind})" for op, _ in tangle.uses}
            how = "tied" if len(tangle.uses) > 1 else "derived"
            text = " + ".join(sorted(rules))
            text = text if "general" in text else f"{text}, {how}"
            report |= {names[id(leaf.leaf)]: text for leaf in tangle.leaves}
        return report

    def _add_site(self, vertex: Vertex, inputs: list[int]) -> None:
        trace = self.trace
        rule, layouts = FAST_RULES.get(vertex.kind), trace.layouts[vertex]
        if rule and list(layouts) == [0] and trace.summed.get(vertex) == inputs:
            place = layouts[0].locate(vertex.shapes[0])
            site = place and Site(vertex, inputs, layouts[0], *place, trace.hypothesis.batch)
            if site and rule.accepts(site):
                self.sites.append((site, rule))
                for index in inputs:
                    if leaf := self._sole_leaf(vertex.source(index)):
                        self.direct[vertex, index] = leaf
                    else:
                        self._entangle([(vertex, index)])
                return
        self.replayed[vertex] = inputs
        self._entangle([(vertex, index) for index in inputs])

    def _sole_leaf(self, edge: Edge) -> Vertex | None:
        while self.trace.uses[edge] == 1:
            vertex = edge[0]
            if vertex.leaf is not None:
                return vertex
            if vertex.kind not in _KEEP_NORMS:
                break
            edge = vertex.source(0)
        return None

    def _entangle(self, uses: list[Use]) -> None:
        """Put these uses, what lies behind them, and any tangle that they meet, in one tangle."""
        fresh: dict[Vertex, None] = {}
        met: dict[Tangle, None] = {}
        stack = [op.source(index)[0] for op, index in uses]
        while stack:
            vertex = stack.pop()
            if vertex in self._tangle_of:
                met[self._tangle_of[vertex]] = None
            elif vertex not in fresh:
                fresh[vertex] = None
                stack += [each for _, each, _ in self.trace.lineage.operands(vertex)]
        tangle, *others = met or [Tangle()]
        if not met:
            self.tangles.append(tangle)
        for other in others:
            self.tangles.remove(other)
            tangle.uses += other.uses
            fresh |= dict.fromkeys(other.vertices)
        tangle.uses += uses
        tangle.vertices += fresh
        self._tangle_of |= dict.fromkeys(fresh, tangle)
