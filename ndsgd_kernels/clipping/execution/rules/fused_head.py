"""TRL's language-model head, which is fused with its loss and never holds all the logits.

The weight's gradient is Σ_t grad_logits[t] ⊗ hidden[t]. Words are rows of the weight, so the
squared norms of blocks of the vocabulary add up, and one block of logits is enough at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch import saved
from ndsgd_kernels.clipping._torch.nodes import Node
from ndsgd_kernels.clipping.analysis.use import ParameterUse
from ndsgd_kernels.clipping.execution.rules.matmul import product
from ndsgd_kernels.clipping.execution.sample_grads import Grads, SampleGrads

KINDS = ("ChunkedLogProbFunctionBackward",)
# A Function computes every gradient that its forward asked for, unless it is told not to.
SKIPS_ITS_OWN_GRADIENT = True

_SETTINGS = {"compute_dtype", "vocab", "logit_scale", "temperature", "softcap"}
_SAVED_TENSORS = 13  # in the layout that this rule was checked against
BLOCK_ELEMENTS = 1 << 24


@dataclass(slots=True)
class Logits:
    use: ParameterUse
    hidden: Tensor  # [N, D]
    weight: Tensor  # [V, D]
    targets: Tensor  # [N]
    log_sums: Tensor  # [N], of the exponentials of each token's logits
    log_probs: Tensor  # [N], of the targets
    grad: Tensor  # [N]
    scale: float
    temperature: float
    softcap: float | None

    def blocks(self) -> Iterator[tuple[int, SampleGrads]]:
        """The first word of each block, and the gradients of its rows of the weight."""
        # As many logits as the weight has elements take no more room than its gradient will.
        words = max(BLOCK_ELEMENTS, self.weight.numel()) // len(self.hidden)
        for start in range(0, len(self.weight), words):
            yield start, product(self.use, self._grad_logits(start, words), self.hidden)

    def dense(self, samples: slice) -> Tensor:
        return torch.cat([block.dense(samples) for _, block in self.blocks()], 1)

    def squared_norms(self) -> Tensor:
        return torch.stack([block.squared_norms() for _, block in self.blocks()]).sum(0)

    def weighted(self, weights: Tensor) -> Tensor:
        total = torch.empty_like(self.weight)
        for start, block in self.blocks():
            rows = block.weighted(weights)
            total[start : start + len(rows)] = rows
        return total

    def compact(self) -> SampleGrads:
        return self

    def _grad_logits(self, start: int, words: int) -> Tensor:
        weight = self.weight[start : start + words].to(self.hidden.dtype)
        logits = (self.hidden @ weight.T).float().mul_(self.scale)
        slope = None
        if self.softcap is not None:
            capped = logits.div_(self.softcap).tanh_()
            slope, logits = 1 - capped.square(), capped * self.softcap
        probabilities = logits.div_(self.temperature).sub_(self.log_sums[:, None]).exp_()
        place = (self.targets - start)[:, None]
        is_here = (place >= 0) & (place < len(weight))
        place = place.clamp(0, len(weight) - 1)
        # p − 1 from the target's own logarithm, which keeps its digits when p is near 1.
        own = torch.where(is_here, self.log_probs.expm1()[:, None], probabilities.gather(1, place))
        factor = self.grad[:, None] * (-self.scale / self.temperature)
        grads = probabilities.scatter_(1, place, own).mul_(factor)
        return (grads if slope is None else grads.mul_(slope)).to(self.hidden.dtype)


def _is_plain(node: Node) -> bool:
    """No bias, and a softmax over the whole vocabulary."""
    tensors = saved.peek(node, "tensors")
    if len(tensors) != _SAVED_TENSORS or not vars(node).keys() >= _SETTINGS:
        return False
    weight, bias, support, scored = (tensors[place] for place in (1, 2, 8, 9))
    return bias is None and support is None and scored is None and node.vocab == len(weight)


def accepts(use: ParameterUse) -> bool:
    return use.inputs == [1] and use.op.read(_is_plain)


def sample_grads(use: ParameterUse, grad: Tensor) -> Grads:
    node = use.op.node
    hidden, weight, _, targets, log_sums, _, log_probs, *_ = use.saved("tensors")
    tensors = hidden.to(node.compute_dtype), weight, targets, log_sums, log_probs, grad.float()
    logits = Logits(replace(use), *tensors, node.logit_scale, node.temperature, node.softcap)
    if len(hidden) * len(weight) <= max(BLOCK_ELEMENTS, weight.numel()):
        return {1: next(logits.blocks())[1]}
    return {1: logits}
