"""All that the passes need to know of a plan, worked out once for the steps that share it."""

import math

from ndsgd_kernels.clipping.analysis.graph import Operand, Vertex
from ndsgd_kernels.clipping.analysis.plan import Plan
from ndsgd_kernels.clipping.execution.derived import find_shortcut
from ndsgd_kernels.clipping.execution.stacking import find_stacks

Layer = str  # the parameters that share a bound: "" for all of them, or a key of max_grad_norm


class Schedule:
    def __init__(self, plan: Plan, layers: dict[int, Layer], spare_elements: int) -> None:
        """`layers` has each clipped parameter's layer, by the parameter's id."""
        self.plan = plan
        self.leaf_layers: dict[Vertex, Layer] = {leaf: layers[id(leaf.leaf)] for leaf in plan.names}
        self.layers: dict[Operand, Layer] = {
            operand: self.leaf_layers[leaf] for operand, leaf in plan.direct.items()
        }
        self.two_pass = plan.needs_second_pass(spare_elements)
        for subgraph in plan.subgraphs:
            layer, *others = {self.leaf_layers[leaf] for leaf in subgraph.leaves}
            self.layers |= dict.fromkeys(subgraph.operands, layer)
            self.two_pass |= bool(others)
            subgraph.shortcut = find_shortcut(subgraph, plan)
        self.stacks = find_stacks(plan, self.layers)
        stacked = {op for stack in self.stacks for op in stack.ops}
        self.single_uses = [(use, rule) for use, rule in plan.uses if use.op not in stacked]
        self.rules = plan.rules()
        # Linear multiplies by weight.T, whose node need not run only to transpose a sum back.
        self.transposed = {
            operand
            for operand, leaf in plan.direct.items()
            if (view := operand[0].source(operand[1])[0]).kind == "T" and view.source(0)[0] is leaf
            if len(view.shapes[0]) == 2
        }

    def general_cost(self) -> tuple[float, Vertex] | None:
        """For one sample, the general rule's share of a plain step, and its largest parameter."""
        plan = self.plan
        replayed = {*plan.replayed, *(edge.op for edge in plan.shared_boundary)}
        slow = [s for s in plan.subgraphs if any(op in replayed for op, _ in s.operands)]
        if not slow:
            return None
        again = replayed.union(*(subgraph.vertices for subgraph in slow))
        share = sum(map(_elements, again)) / sum(map(_elements, plan.trace.dependence.operands))
        leaves = (leaf for subgraph in slow for leaf in subgraph.leaves)
        return 2 / 3 * share, max(leaves, key=_elements)  # a backward is two thirds of a step


def _elements(vertex: Vertex) -> int:
    return sum(map(math.prod, vertex.shapes))
