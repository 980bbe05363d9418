"""Training on noisy labels with nothing to tune: find the turn, measure the noise, relabel."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from ndsgd_kernels.common.state import Stateful, copy_weights
from ndsgd_kernels.noisy_labels.averaging import WeightAverage
from ndsgd_kernels.noisy_labels.evaluation import (
    Forward,
    call_model,
    check_index,
    check_labels,
    predict_samples,
)
from ndsgd_kernels.noisy_labels.label_model import fit_label_model

# The turn comes by this share of the epochs at the latest, so that every sample is trained on.
LATEST_TURN = 0.75
# Clean but hard data gets estimates of a few percent, which are not worth a rollback.
CLEAN_RATE = 0.03
# In nats of held-out log-likelihood, over guessing by the labels' frequencies.
LEAST_SKILL = 5.0


class Auto(Stateful):
    """Trains on `labels` [N], some of which may be wrong, for `epochs` epochs.

    Use `loss` in place of cross-entropy, and call `end_epoch` after each epoch. A few samples are
    held out until their loss under the averaged weights stops falling: the `turning_point`. They
    then give `noise_rate` and `noise_matrix`. If there is noise, the model goes back to its best
    averaged weights, and `targets` [N, K], each sample's class probabilities given its label,
    replace the labels. If the loss is still falling late in the run, the labels stay and
    `noise_rate` is None. The last `end_epoch` leaves the averaged weights in the model.
    """

    _saved = (
        "held_out",
        "held_out_losses",
        "turning_point",
        "noise_rate",
        "noise_matrix",
        "targets",
        "epoch",
        "_best",
    )

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        labels: Tensor,
        epochs: int,
        *,
        seed: int = 0,
        forward: Forward = call_model,
    ) -> None:
        self.labels = check_labels(labels)
        samples = len(self.labels)
        if samples < 5:
            raise ValueError(f"labels must cover at least 5 samples, got {samples}")
        if epochs < 1:
            raise ValueError(f"epochs must be at least 1, got {epochs}")
        self.model, self.epochs, self.forward = model, epochs, forward
        order = torch.randperm(samples, generator=torch.Generator().manual_seed(seed))
        # Seeing the loss stop falling takes two epochs, and acting on it a third.
        held = min(max(samples // 10, 200), samples // 5, 2000) if epochs >= 3 else 0
        self.held_out = order < held
        self.held_out_losses: list[float] = []
        self.turning_point: int | None = None if held else 0
        self.noise_rate: float | None = None
        self.noise_matrix: Tensor | None = None
        self.targets: Tensor | None = None
        self.epoch = 0
        self._best: dict[str, Any] = {}
        last = optimizer[-1] if isinstance(optimizer, Sequence) else optimizer
        self._average = WeightAverage(model, last)

    def loss(self, logits: Tensor, index: Tensor) -> Tensor:
        """The mean loss of logits [B, K] for the samples at `index` [B] of the data set."""
        self._move_to(logits.device)
        index = check_index(index, logits).to(logits.device)
        if self.turning_point is None:
            losses = F.cross_entropy(logits, self.labels[index], reduction="none")
            return (losses * ~self.held_out[index]).mean()
        return F.cross_entropy(
            logits, (self.labels if self.targets is None else self.targets)[index]
        )

    def end_epoch(self, loader: Iterable[Any]) -> None:
        """Look for the turn, or refine the targets. Under torch.distributed every rank calls this.

        `loader` gives the training set with its indices, as `Indexed` does, best unaugmented.
        """
        if self.epoch >= self.epochs:
            raise RuntimeError(f"end_epoch was called more than epochs={self.epochs} times")
        self._average.end_epoch()
        if self.turning_point is None:
            self._watch(loader)
        elif self.targets is not None and self.epoch + 1 < self.epochs:
            self._refine(loader)
        self.epoch += 1
        if self.epoch == self.epochs:
            self._average.finish()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"average": self._average.state_dict()}

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self._average.load_state_dict(state["average"])

    def _watch(self, loader: Iterable[Any]) -> None:
        epoch = self.epoch + 1
        with self._average.applied():
            logits, seen = self._predict(loader)
            check_labels(self.labels, logits.shape[1])
            judges = self.held_out & seen
            if not judges.any():
                raise ValueError("loader must give the whole training set")
            loss = F.cross_entropy(logits[judges], self.labels[judges]).item()
            if loss < min(self.held_out_losses, default=math.inf):
                weights = copy_weights(self.model)
                self._best = {"epoch": epoch, "weights": weights, "logits": logits, "seen": seen}
        self.held_out_losses.append(loss)
        # Labels are better than the guesses of a model that is still learning, or has not begun.
        stalled = epoch - self._best["epoch"] if self._has_learnt(judges) else 0
        if stalled >= max(2, self.epochs // 10) or epoch + 1 > LATEST_TURN * self.epochs:
            if stalled:
                self._relabel(self._best)
            self.turning_point, self._best = epoch, {}

    def _has_learnt(self, judges: Tensor) -> bool:
        """Whether the best epoch predicted the held-out labels better than their frequencies do."""
        shares = self.labels.bincount() / len(self.labels)
        blind_loss = -shares[self.labels[judges]].log().mean().item()
        return (blind_loss - min(self.held_out_losses)) * int(judges.sum()) > LEAST_SKILL

    def _relabel(self, best: dict[str, Any]) -> None:
        logits, seen = (best[name].to(self.labels.device) for name in ("logits", "seen"))
        fit = fit_label_model(logits[seen], self.labels[seen], self.held_out[seen])
        self.noise_rate, self.noise_matrix = fit.rate, fit.matrix
        if fit.rate > CLEAN_RATE:
            self.targets = F.one_hot(self.labels, logits.shape[1]).float()
            self.targets[seen] = fit.posterior
            self.model.load_state_dict(best["weights"])
            self._average.restart()

    def _refine(self, loader: Iterable[Any]) -> None:
        """Move the targets towards the predictions, so that their errors are not memorised either.

        The pace falls with time, and is slow under little noise, where labels are worth more.
        """
        with self._average.applied():
            logits, seen = self._predict(loader)
        assert self.targets is not None
        assert self.noise_rate is not None
        assert self.turning_point is not None
        pace = self.noise_rate / math.sqrt(self.epoch + 1 - self.turning_point)
        self.targets[seen] = self.targets[seen].lerp(logits[seen].softmax(1), pace)

    def _predict(self, loader: Iterable[Any]) -> tuple[Tensor, Tensor]:
        logits, seen = predict_samples(self.model, loader, self.forward, len(self.labels))
        if not logits.isfinite().all():
            raise FloatingPointError("the model's logits are not finite: training has diverged")
        self._move_to(logits.device)
        return logits, seen

    def _move_to(self, device: torch.device) -> None:
        self.labels, self.held_out = self.labels.to(device), self.held_out.to(device)
        if self.targets is not None:
            self.targets = self.targets.to(device)
