"""Ranks the training labels by how likely they are wrong, from the logits that training has."""

from typing import NamedTuple

import torch
from torch import Tensor

from ndsgd_kernels.common import ranks
from ndsgd_kernels.common.state import Stateful
from ndsgd_kernels.noisy_labels.evaluation import check_index, check_labels


class Suspects(NamedTuple):
    """One entry for each sample, the most doubtful first."""

    index: Tensor  # type: ignore[assignment]
    score: Tensor
    suggested: Tensor


class LabelAudit(Stateful):
    """Averages each sample's training logits over the epochs, at no extra forward pass.

    Call `record` for each batch and `end_epoch` after each epoch. Epoch t weighs 1/t, because a
    model learns what the classes share before it memorises single labels.
    """

    _saved = ("epoch", "_evidence")

    def __init__(self, labels: Tensor, classes: int) -> None:
        self.labels = check_labels(labels, classes)
        self.epoch = 0
        # Each row is a weighted sum of logits, followed by the sum of the weights.
        self._evidence = torch.zeros(len(self.labels), classes + 1, device=self.labels.device)
        self._batches: list[tuple[Tensor, Tensor]] = []

    def record(self, logits: Tensor, index: Tensor) -> None:
        """Note the logits [B, K] of the samples at `index` [B]."""
        self._batches.append((logits.detach().clone(), check_index(index, logits)))

    def end_epoch(self) -> None:
        """Add this epoch's logits, from all ranks, to the evidence."""
        evidence = torch.zeros_like(self._evidence)
        if self._batches:
            logits, index = (torch.cat(part) for part in zip(*self._batches, strict=True))
            rows = torch.nn.functional.pad(logits.to(evidence), (0, 1), value=1.0)
            rows[~rows.isfinite().all(1)] = 0
            evidence.index_add_(0, index.to(evidence.device), rows)
        self._batches.clear()
        self.epoch += 1
        self._evidence += ranks.total(evidence) / self.epoch

    def ranking(self) -> Suspects:
        """Score is the log-odds against the given label; `suggested` is the likeliest class."""
        if self.epoch == 0:
            raise RuntimeError("ranking needs at least one call of end_epoch")
        logits = self._evidence[:, :-1] / self._evidence[:, -1:].clamp(min=1e-30)
        given = self.labels[:, None]
        score = logits.scatter(1, given, -torch.inf).logsumexp(1) - logits.gather(1, given)[:, 0]
        unseen = self._evidence[:, -1] == 0
        score, order = score.masked_fill(unseen, -torch.inf).sort(descending=True, stable=True)
        return Suspects(order, score, torch.where(unseen, self.labels, logits.argmax(1))[order])
