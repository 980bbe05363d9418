"""What is wrong with each sample of every split, by its neighbours or by a network's training."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import ndsgd_kernels as nk
from ndsgd_kernels.train.batches import outputs
from ndsgd_kernels.train.dataset import Dataset, Split

NEIGHBOURS = 5


@dataclass(frozen=True)
class Findings:
    """Arrays have one entry for each audited sample, with the training split first."""

    rows: np.ndarray  # in the source
    labels: np.ndarray
    score: np.ndarray  # the log-odds against the label
    wrong: np.ndarray
    suggested: np.ndarray
    neighbours: np.ndarray  # [N, up to 5] places in these arrays, or -1
    duplicate_group: np.ndarray  # a number that duplicates share, or -1
    outlier_score: np.ndarray  # 0 unless the sample is an outlier
    noise_rate: float | None  # in the training split
    reason: str | None  # why there is no rate, and so no flag

    def ranking(self) -> np.ndarray:
        """The places of the samples, the most doubtful first."""
        return np.lexsort([-self.score, ~self.wrong])

    def figures(self, train: Split) -> dict[str, float | None]:
        figures = {"estimated_noise_rate": self.noise_rate, "flagged": int(self.wrong.sum())}
        if train.clean is not None and 0 < (wrong := (train.y != train.clean).numpy()).mean() < 1:
            ranks = pd.Series(self.score[: len(train)]).rank().to_numpy()
            above = ranks[wrong].mean() - (wrong.sum() + 1) / 2
            figures["suspects_auroc"] = float(above / (~wrong).sum())
        return figures


def judge_features(data: Dataset) -> Findings:
    """Audit inputs whose distances mean something as they are."""
    whole = _all_splits(data)
    # A table's columns are already weighted against each other.
    metric = "euclidean" if data.encoding.get("kind") == "table" else "auto"
    x, labels, checked = (
        whole.x.flatten(1).float(),
        whole.y.numpy(),
        data.source.checked[whole.rows],
    )
    report = nk.audit(x.numpy(), labels, confirmed=checked, metric=metric)
    log_odds = torch.from_numpy(report.score).double().logit(1e-9).numpy()
    return Findings(
        whole.rows,
        labels,
        np.where(checked, -np.inf, log_odds),
        report.wrong,
        report.suggested,
        report.neighbours[:, :NEIGHBOURS],
        report.duplicate_group,
        np.where(report.outliers, report.outlier_score, 0),
        None if report.noise_rate is None else float(report.score[: len(data.train)].mean()),
        report.reason,
    )


def judge_network(
    data: Dataset, model: nn.Sequential, audit: nk.LabelAudit, noise_rate: float | None
) -> Findings:
    """Judge trained samples by their logits over the epochs, as the last ones are memorised."""
    whole, trained = _all_splits(data), len(data.train)
    features = outputs(model[:-1], whole.x)
    logits, given = outputs(model[-1], features), whole.y[:, None]
    score = logits.scatter(1, given, -torch.inf).logsumexp(1) - logits.gather(1, given)[:, 0]
    suggested = logits.argmax(1)
    suspects = audit.ranking()
    index = suspects.index.cpu()
    score[index], suggested[index] = suspects.score.cpu(), suspects.suggested.cpu()
    checked = torch.from_numpy(data.source.checked[whole.rows])
    score[checked], suggested[checked] = -torch.inf, whole.y[checked]
    wrong = _flags(score, trained, noise_rate or 0) & (suggested != whole.y)
    digests = pd.Series(data.source.samples.digests[whole.rows])
    return Findings(
        whole.rows,
        whole.y.numpy(),
        score.double().numpy(),
        wrong.numpy(),
        suggested.numpy(),
        nk.knn(features, min(NEIGHBOURS, len(features) - 1))[1].numpy(),
        # A network draws a class's samples together, so only exact copies count here.
        np.where(digests.duplicated(keep=False), digests.factorize()[0], -1),
        np.zeros(len(whole)),
        noise_rate,
        None if noise_rate is not None else "this run could not estimate how many are wrong",
    )


def _flags(score: Tensor, trained: int, rate: float) -> Tensor:
    """Flag the share `rate` of the first `trained` samples, and others that are as doubtful."""
    count = round(rate * trained)
    return score >= (score[:trained].topk(count).values[-1] if count else torch.inf)


def _all_splits(data: Dataset) -> Split:
    splits = (data.train, data.test, data.validation)
    x, y = (torch.cat([getattr(split, name) for split in splits]) for name in "xy")
    return Split(x, y, np.concatenate([split.rows for split in splits]))
