"""What the audit concludes about class labels and about tags."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ndsgd_kernels.noisy_labels.auditing.classes import judge_classes
from ndsgd_kernels.noisy_labels.auditing.graph import Graph

# A model's probabilities are believed no further than this, as its zeros would overrule all else.
LEAST_PROBABILITY = 1e-3


class Verdict(NamedTuple):
    score: Tensor  # [N]: the probability that the label is wrong
    alternative: Tensor  # like the labels: the likeliest value if it is wrong, or missing
    noise_rate: float | None
    reason: str | None = None
    unjudged: Sequence[int] = ()  # the classes or tags that the features do not pick out


def no_verdict(labels: Tensor, reason: str) -> Verdict:
    return Verdict(torch.zeros(len(labels)), labels, None, reason)


def on_classes(graph: Graph, labels: Tensor, count: int, probabilities: Tensor | None) -> Verdict:
    """Judge class numbers [N], with -1 for none, given a model's `probabilities` [N, K] or not."""
    if count < 2:
        return no_verdict(labels, "the labels have fewer than two classes")
    opinions = [] if probabilities is None else [(probabilities + LEAST_PROBABILITY).log_()]
    judged = judge_classes(graph, labels, count, opinions)
    if judged.reason:
        return no_verdict(labels, judged.reason)
    is_rival = (judged.classes != labels) & (judged.classes < count)
    support, place = judged.posterior.where(is_rival, -1).max(0, keepdim=True)
    has_rival = support[0] >= 0
    score = judged.score * has_rival
    return Verdict(
        score,
        judged.classes.gather(0, place)[0].where(has_rival, labels),
        float(score[labels >= 0].mean()),
        unjudged=(~judged.recognised).nonzero()[:, 0].tolist(),
    )


def on_tags(graph: Graph, tags: Tensor, probabilities: Tensor | None) -> Verdict:
    """Judge each of the `tags` [N, L] as two classes. A row scores as its most doubtful tag."""
    score, all_right = torch.zeros(len(tags)), torch.ones(len(tags))
    alternative, unjudged = tags.clone(), []
    for number, tag in enumerate(tags.T):
        both = None
        if probabilities is not None:
            both = torch.stack([1 - probabilities[:, number], probabilities[:, number]], 1)
        verdict = on_classes(graph, tag.long(), 2, both)
        if verdict.reason:
            unjudged.append(number)
        score, all_right = score.maximum(verdict.score), all_right * (1 - verdict.score)
        alternative[:, number] ^= verdict.score > 0.5
    if len(unjudged) == tags.shape[1]:
        return no_verdict(tags, "the features predict none of the tags well enough")
    return Verdict(score, alternative, float(1 - all_right.mean()), unjudged=unjudged)
