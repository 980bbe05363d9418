"""Per-sample gradients of a shared input, from an op's output gradient and what it saved.

A fast rule is a module with the node `KINDS` it knows, `accepts(use)`, `sample_grads(use, grad)`
and optionally `stacking(use)`. Whatever none of them accepts takes the general rule.

`accepts` and `stacking` run once for a plan, so they read through `use.op`, which notes what they
read. `sample_grads` runs in each step, and reads through `use`.
"""

from typing import Any

from ndsgd_kernels.clipping.execution.rules import (
    broadcast,
    convolution,
    embedding,
    experts,
    fused_head,
    matmul,
    normalisation,
    recurrent,
)

_RULES = broadcast, convolution, embedding, experts, fused_head, matmul, normalisation, recurrent
FAST_RULES: dict[str, Any] = {kind: rule for rule in _RULES for kind in rule.KINDS}
