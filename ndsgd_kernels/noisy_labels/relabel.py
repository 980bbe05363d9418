"""Turns the audit's judgement of a model's own features into targets to train on."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ndsgd_kernels.noisy_labels.auditing.classes import Judgement, judge_classes
from ndsgd_kernels.noisy_labels.auditing.graph import Graph, scaling
from ndsgd_kernels.noisy_labels.own_features import View

# Neighbours are sought within blocks of about this many rows, so that time grows linearly.
BLOCK_ROWS = 50_000
BLOCK_ROWS_PER_CLASS = 50
# Past either of these, estimates of the noise rate were more than 5 points off.
MOST_SURE_DOUBT = 0.1
MOST_STANDARD_ERROR = 0.03


class Relabelling(NamedTuple):
    """A judgement of `labels` [I] in K `classes`, whose rate is measured on the `trusted` [I]."""

    judgement: Judgement
    labels: Tensor
    classes: int
    trusted: Tensor

    @property
    def rate(self) -> float:
        return float(self.judgement.score[self.trusted].mean())

    @property
    def reason(self) -> str | None:
        """Why `rate` is too uncertain to report, or None."""
        model = self.judgement.model
        if not self.judgement.has_skill:
            return "the model's features do not tell the classes apart"
        if model.sure_doubt > MOST_SURE_DOUBT:
            return "the model is so unsure that a wrong label looks like a hard sample"
        variance = self.rate * (1 - self.rate) * (1 / model.sure_rows - 1 / len(self.labels))
        if variance > MOST_STANDARD_ERROR**2:
            return "too few samples are both sure of their class and unseen by the model"
        return None

    def hits(self) -> Tensor:
        """Whether [I] each label is the class that the other samples point to."""
        likeliest = self.judgement.model.prior.argmax(0, keepdim=True)
        return self.judgement.classes.gather(0, likeliest)[0] == self.labels

    def targets(self) -> Tensor:
        """P(class | x, label), as [I, K]."""
        classes, posterior = self.judgement.classes, self.judgement.posterior
        listed = posterior * (classes < self.classes)
        unlisted = (1 - listed.sum(0)).clamp(min=0) / self.classes
        targets = unlisted[:, None].repeat(1, self.classes)
        return targets.scatter_add_(1, classes.T % self.classes, listed.T)

    def matrix(self) -> Tensor:
        """How often [K, K] each class gets each label."""
        counts = 1e-3 * torch.eye(self.classes + 1, self.classes).float()
        pairs = (self.judgement.classes, self.labels)
        return F.normalize(counts.index_put_(pairs, self.judgement.posterior, True)[:-1], p=1)


@torch.autocast("cpu", enabled=False)
def relabel(view: View, labels: Tensor, held_out: Tensor | None = None) -> Relabelling:
    """Judge those of the `labels` [I] that the `view` has seen, as `audit` would.

    A model that was trained on the labels outside `held_out` [I] also has its logits weighed.
    """
    rows = slice(None) if view.seen.all() else view.seen
    features, labels, classes = view.features[rows], labels[rows].cpu(), view.logits.shape[1]
    opinions, trusted = [], torch.ones(len(labels), dtype=torch.bool)
    if held_out is not None:
        opinions, trusted = [view.logits[rows].cpu()], held_out[rows].cpu()
    blocks = -(-len(labels) // max(BLOCK_ROWS, BLOCK_ROWS_PER_CLASS * classes))
    graph = Graph(scaling(features, "auto")(features), blocks=blocks)
    judgement = judge_classes(graph, labels, classes, opinions, trusted)
    return Relabelling(judgement, labels, classes, trusted)
