"""Per-sample gradients of a shared input, from an op's output gradient and what it saved.

A fast rule is a module with the node `KINDS` it knows, `accepts(site)` and
`sample_grads(site, grad)`. Whatever none of them accepts takes the general rule.
"""

from types import ModuleType

from ndsgd_kernels.clipping.rules import (
    broadcast,
    convolution,
    embedding,
    experts,
    matmul,
    normalisation,
)

FAST_RULES: dict[str, ModuleType] = {
    kind: rule
    for rule in (broadcast, convolution, embedding, experts, matmul, normalisation)
    for kind in rule.KINDS
}
