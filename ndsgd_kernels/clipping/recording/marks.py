"""What the forward pass writes on autograd's nodes, for the backward to read.

A mark lives and dies with its node, and refers only to older nodes. So a forward that gets no
backward leaves nothing behind, and there is no cycle for the garbage collector.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ndsgd_kernels.clipping._torch.nodes import Node

if TYPE_CHECKING:
    from ndsgd_kernels.clipping.recording.calls import Call

KEY = "ndsgd_kernels"

Value = tuple[Node, int]  # an autograd node or a taped op, and which of its outputs


@dataclass(slots=True)
class Marks:
    calls: list["Call"] = field(default_factory=list)  # in which the node met data, or was returned
    taped: dict[int, Value] = field(default_factory=dict)  # the same op on the tape, by output
    returned: list[tuple["Call", int]] = field(default_factory=list)
    is_hooked: bool = False  # a user's hook may change the gradient of an output
    is_scaled: bool = False  # a GradScaler's product


def marks_of(node: Node) -> Marks:
    metadata = node.metadata
    if (marks := metadata.get(KEY)) is None:
        marks = metadata[KEY] = Marks()
    return marks
