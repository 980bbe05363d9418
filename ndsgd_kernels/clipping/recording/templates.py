"""Remembers which ops a call of a torch function comes to, so that it is watched only once.

Watching costs some 50 µs an op, and a frozen backbone has hundreds. The same function on tensors
of the same shapes, with the same other arguments, means the same whatever their values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.clipping.analysis import kinds
from ndsgd_kernels.clipping.recording.marks import Value
from ndsgd_kernels.clipping.recording.taped_op import NOTHING, TapedOp

MOST_TEMPLATES = 4096

_PLAIN = (
    int,
    float,
    bool,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.memory_format,
)


class Unusual(Exception):
    """The call takes something that a key cannot stand for."""


def key_of(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """What decides the meaning of these arguments. Their tensors are added to `tensors`."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, Tensor):
        # Torch reads a short list of integers on the host, as an index or as sizes.
        is_read = value.ndim < 2 and not value.is_floating_point()
        if is_read or value.is_nested or (value.requires_grad and torch.is_grad_enabled()):
            raise Unusual
        tensors.append(value)
        return value.shape, value.dtype
    if kind is slice or kind is dict:
        items = (value.start, value.stop, value.step) if kind is slice else value.items()
        return kind, *[key_of(item, tensors) for item in items]
    if kind in (tuple, list, torch.Size):
        return kind, *[key_of(item, tensors) for item in value]
    raise Unusual


@dataclass(frozen=True, slots=True)
class Template:
    """Values are numbered: nothing, then the call's tensors, then each op's outputs in turn."""

    ops: list[tuple[TapedOp, list[int]]]  # each without its operands, and their numbers
    results: list[int]

    @staticmethod
    def of(given: Sequence[Value], ops: list[TapedOp], results: list[Value]) -> "Template | None":
        numbers = {value: number for number, value in enumerate(given, start=1)} | {NOTHING: 0}
        if len(numbers) - 1 < sum(value != NOTHING for value in given):
            return None  # one tensor came twice, which another call's need not
        steps, count = [], len(given) + 1
        for op in ops:
            operands = [numbers.get(value, -1) for value in op.next_functions]
            if -1 in operands or op.kind in kinds.ROUTING or op.rerun is not None:
                return None
            steps.append(
                (TapedOp(op.kind, op.shapes, (), op.operand_shapes, op.arguments), operands)
            )
            numbers |= {(op, output): count + output for output in range(len(op.shapes))}
            count += len(op.shapes)
        found = [numbers.get(value, -1) for value in results]
        return None if -1 in found else Template(steps, found)

    def apply(self, given: Sequence[Value]) -> list[Value]:
        """The values of the call's results."""
        values = [NOTHING, *given]
        for like, numbers in self.ops:
            operands = tuple([values[number] for number in numbers])
            op = TapedOp(like.kind, like.shapes, operands, like.operand_shapes, like.arguments)
            values += [(op, output) for output in range(len(like.shapes))]
        return [values[number] for number in self.results]
