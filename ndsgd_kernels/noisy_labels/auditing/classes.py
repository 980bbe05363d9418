"""Judges class labels by the labels of each row's neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor

from ndsgd_kernels.noisy_labels.auditing.graph import Graph


class Verdict(NamedTuple):
    score: Tensor
    alternative: Tensor
    noise_rate: float | None
    reason: str | None = None


def judge_classes(graph: Graph, labels: Tensor, classes: int) -> Verdict:
    theirs = labels[graph.neighbours]
    votes = torch.zeros(len(labels), classes).scatter_add_(
        1, theirs.clamp(min=0), (theirs >= 0).float()
    )
    own = labels.clamp(min=0)[:, None]
    rival, alternative = votes.scatter(1, own, 0).max(1)
    score = (rival / (rival + votes.gather(1, own)[:, 0] + 1e-9)) * (labels >= 0)
    return Verdict(score, alternative, float((score > 0.5).float().mean()))
