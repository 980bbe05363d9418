"""Ranks the training labels by how likely they are wrong, from the logits that training has."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ndsgd_kernels.common import ranks
from ndsgd_kernels.common.state import Stateful
from ndsgd_kernels.noisy_labels.places import IGNORE_INDEX, Places, check_labels

# The evidence is worked on this many rows at a time, so that it is never copied whole.
CHUNK = 4096


class Suspects(NamedTuple):
    """One entry for each label, the most doubtful first.

    `index` is the sample [I], or for labels by token the sample and the token [I, 2].
    """

    index: Tensor  # type: ignore[assignment]
    score: Tensor
    suggested: Tensor


class LabelAudit(Stateful):
    """Averages the training logits of `labels` [N] or [N, T], at no extra forward pass.

    Call `record` for each batch and `end_epoch` after each epoch. Epoch t weighs 1/t, because a
    model learns what the classes share before it memorises single labels. Labels of -100 are
    left out.
    """

    _saved = ("epoch", "_evidence")

    def __init__(self, labels: Tensor, classes: int) -> None:
        self.labels = check_labels(labels, classes, padded=True)
        self.epoch = 0
        self._places = Places(self.labels != IGNORE_INDEX)
        # Each row is a weighted sum of logits, followed by the sum of the weights.
        self._evidence = torch.zeros(self._places.count, classes + 1, device=self.labels.device)

    def record(self, logits: Tensor, index: Tensor) -> None:
        """Note the logits [B, K] or [B, T, K] of the samples at `index` [B]."""
        places = self._places.of(logits, index)
        rows = F.pad(logits.detach().flatten(0, -2).to(self._evidence.dtype), (0, 1), value=1.0)
        rows = rows.where((rows.isfinite().all(1) & (places >= 0))[:, None], 0)
        self._evidence = self._evidence.to(logits.device)
        # `end_epoch` averages over the ranks, which keeps the earlier epochs and sums this one.
        weight = ranks.count() / (self.epoch + 1)
        self._evidence.index_add_(0, places.clamp(min=0), rows, alpha=weight)

    def end_epoch(self) -> None:
        """Join this epoch's logits from all ranks."""
        if ranks.count() > 1:
            for rows in self._evidence.split(CHUNK):
                rows.copy_(ranks.total(rows) / ranks.count())
        self.epoch += 1

    def ranking(self) -> Suspects:
        """Score is the log-odds against the given label; `suggested` is the likeliest class."""
        if self.epoch == 0:
            raise RuntimeError("ranking needs at least one call of end_epoch")
        counted = self.labels != IGNORE_INDEX
        chunks = zip(self._evidence.split(CHUNK), self.labels[counted].split(CHUNK), strict=True)
        judged = [_judge(evidence.to(given.device), given) for evidence, given in chunks]
        score, suggested = (torch.cat(part) for part in zip(*judged, strict=True))
        score, order = score.sort(descending=True, stable=True)
        return Suspects(counted.nonzero().squeeze(1)[order], score, suggested[order])


def _judge(evidence: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    logits = evidence[:, :-1] / evidence[:, -1:].clamp(min=1e-30)
    unseen, likeliest = evidence[:, -1] == 0, logits.argmax(1)
    own = logits.gather(1, given[:, None])[:, 0]
    score = logits.scatter_(1, given[:, None], -torch.inf).logsumexp(1) - own
    return score.masked_fill(unseen, -torch.inf), given.where(unseen, likeliest)
