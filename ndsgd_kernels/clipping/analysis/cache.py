"""Keeps the plans of graphs that repeat."""

from collections.abc import Hashable
from typing import Any

from ndsgd_kernels.clipping._torch.nodes import Node
from ndsgd_kernels.clipping.analysis.graph import Graph

# A last, smaller batch, a few branches or a few sequence lengths each take one.
MOST_PLANS = 16


class PlanCache:
    """A plan fits if the graph's signature is the same, and all that its analysis read is too."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Graph, Any]] = {}

    def take(self, signature: Hashable, found: list[Node]) -> Any:
        """What was kept for such a graph, now bound to these nodes, or None."""
        graph, kept = self._entries.pop(signature, (None, None))
        if graph is None or not graph.evidence.holds_for(found):
            return None
        graph.bind(found)
        return kept

    def put(self, signature: Hashable, graph: Graph, kept: Any) -> None:
        graph.unbind()
        if graph.evidence.is_complete:
            self._entries[signature] = graph, kept
            if len(self._entries) > MOST_PLANS:
                del self._entries[next(iter(self._entries))]
