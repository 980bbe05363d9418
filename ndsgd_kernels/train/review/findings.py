"""What is wrong with each sample of every split, by its neighbours or by a network's training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import ndsgd_kernels as nk
from ndsgd_kernels.train.batches import outputs
from ndsgd_kernels.train.data.samples import digests
from ndsgd_kernels.train.dataset import Dataset, Split

NEIGHBOURS = 5


@dataclass(frozen=True)
class Findings:
    """Arrays have one entry for each audited sample, with the training split first."""

    rows: np.ndarray  # in the source
    labels: np.ndarray
    score: np.ndarray  # the log-odds against the label, or -inf where it is not judged
    wrong: np.ndarray
    suggested: np.ndarray
    neighbours: np.ndarray  # [N, up to 5] places in these arrays
    duplicate_group: np.ndarray  # a number that duplicates share, or -1
    outlier_score: np.ndarray  # 0 unless the sample is an outlier
    noise_rate: float | None  # in the training split
    reason: str | None  # why there is no rate, and so no flag
    unjudged: Sequence[int] = ()  # classes that the features do not pick out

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
    # Rows that differ only in columns of little weight lie close, and are no duplicates.
    is_plain_table = not any(c.medium or c.kind == "array" for c in data.source.samples.columns)
    log_odds = torch.from_numpy(report.score).double().logit(1e-9).numpy()
    return Findings(
        whole.rows,
        labels,
        np.where(checked | (report.noise_rate is None), -np.inf, log_odds),
        report.wrong,
        report.suggested,
        report.neighbours[:, :NEIGHBOURS],
        _copies(digests(x.numpy())) if is_plain_table else report.duplicate_group,
        np.where(report.outliers, report.outlier_score, 0),
        None if report.noise_rate is None else float(report.score[: len(data.train)].mean()),
        report.reason,
        report.unjudged,
    )


def judge_run(
    data: Dataset, model: nn.Sequential, audit: nk.LabelAudit, noise_rate: float | None
) -> Findings:
    """Judge by the inputs where they can tell, and else by what the model made of them."""
    if not data.has_fixed_features:
        return judge_network(data, model, audit, noise_rate)
    by_inputs = judge_features(data)
    if by_inputs.noise_rate is not None:
        return by_inputs
    return replace(
        judge_network(data, model, audit, noise_rate),
        duplicate_group=by_inputs.duplicate_group,
        outlier_score=by_inputs.outlier_score,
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
    return Findings(
        whole.rows,
        whole.y.numpy(),
        score.double().numpy(),
        wrong.numpy(),
        suggested.numpy(),
        nk.knn(features, min(NEIGHBOURS, len(features) - 1))[1].numpy(),
        # A network draws a class's samples together, so only exact copies count here.
        _copies(data.source.samples.digests[whole.rows]),
        np.zeros(len(whole)),
        noise_rate,
        None if noise_rate is not None else "this run could not estimate how many are wrong",
    )


def _copies(keys: np.ndarray) -> np.ndarray:
    """A number that equal keys share, or -1 for a key that stands alone."""
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return np.where(sizes[groups] > 1, groups, -1)


def _flags(score: Tensor, trained: int, rate: float) -> Tensor:
    """Flag the share `rate` of the first `trained` samples, and others that are as doubtful."""
    count = round(rate * trained)
    return score >= (score[:trained].topk(count).values[-1] if count else torch.inf)


def _all_splits(data: Dataset) -> Split:
    splits = (data.train, data.test, data.validation)
    x, y = (torch.cat([getattr(split, name) for split in splits]) for name in "xy")
    return Split(x, y, np.concatenate([split.rows for split in splits]))
