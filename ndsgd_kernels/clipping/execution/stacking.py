"""Takes small layers that are alike in one call of their rule, as one larger batch.

A call costs some 30 µs of Python, which is more than a small layer's own backward. Twelve layers
of 8 samples become one layer of 96.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch import nodes, saved
from ndsgd_kernels.clipping.analysis.graph import Operand
from ndsgd_kernels.clipping.analysis.plan import Plan
from ndsgd_kernels.clipping.analysis.use import ParameterUse
from ndsgd_kernels.clipping.execution.sample_grads import Dense, Outer

# The saved tensors that a rule reads, each with the output's rows; and all else that it goes by.
Stacking = tuple[tuple[str, ...], Hashable]

# Below this many elements, copying the tensors into one costs less than a call for each.
MOST_ELEMENTS = 1 << 15


class Stack:
    def __init__(self, uses: list[ParameterUse], rule: Any, names: tuple[str, ...]) -> None:
        self.ops = [use.op for use in uses]
        self.operands = {index: [(op, index) for op in self.ops] for index in uses[0].inputs}
        self._first, self._rule, self._names = uses[0], rule, names

    def read_saved(self) -> dict[str, Tensor]:
        """Call it before the backward, which frees them."""
        return {
            name: torch.cat([saved.peek(op.node, name) for op in self.ops]) for name in self._names
        }

    def sample_grads(
        self, joined: dict[str, Tensor], grads: Sequence[Tensor | None]
    ) -> dict[int, Dense]:
        """[B, layers, ...] for each shared input."""
        first, count = self._first, len(self.ops)
        if (like := next((grad for grad in grads if grad is not None), None)) is None:
            return {}
        grad = torch.cat([torch.zeros_like(like) if each is None else each for each in grads])
        use = replace(first, batch=count * first.batch, shape=tuple(grad.shape), joined=joined)
        found = {}
        for index, piece in self._rule.sample_grads(use, grad).items():
            dense = piece.formed(slice(None)) if isinstance(piece, Outer) else piece
            norms = dense.known_norms
            norms = None if norms is None else norms.view(count, -1).sum(0)
            by_sample = dense.grads.unflatten(0, (count, -1)).transpose(0, 1)
            found[index] = Dense(by_sample, norms, dense.flipped)
        return found


def find_stacks(plan: Plan, layer_of: Mapping[Operand, str]) -> list[Stack]:
    alike: dict[Any, list[ParameterUse]] = defaultdict(list)
    for use, rule in () if plan.is_checkpointed else plan.uses:
        if _is_small_and_plain(use, plan) and hasattr(rule, "stacking"):
            op = use.op
            if (stacking := rule.stacking(use)) is not None:
                inputs = tuple((i, op.input_shape(i), layer_of[op, i]) for i in use.inputs)
                tensor = use.shape, nodes.output_dtype(op.node), nodes.output_device(op.node)
                alike[rule, stacking, op.kind, inputs, tensor].append(use)
    return [Stack(uses, key[0], key[1][0]) for key, uses in alike.items() if len(uses) > 1]


def _is_small_and_plain(use: ParameterUse, plan: Plan) -> bool:
    sizes = [use.batch * math.prod(use.op.input_shape(index)) for index in use.inputs]
    return (
        max(math.prod(use.shape), *sizes) <= MOST_ELEMENTS
        and (use.axis, use.segments, use.owner) == (0, None, None)
        and use.shape[0] == use.batch * use.width
        and use.op not in plan.trace.loss.scales
        and all((use.op, index) in plan.direct for index in use.inputs)
    )
