"""Training on noisy labels with nothing to tune: find the turn, measure the noise, relabel."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.common.state import Stateful, copy_weights
from ndsgd_kernels.noisy_labels.averaging import WeightAverage
from ndsgd_kernels.noisy_labels.evaluation import Forward, call_model, predict_samples
from ndsgd_kernels.noisy_labels.own_features import View, view_samples
from ndsgd_kernels.noisy_labels.places import IGNORE_INDEX, Places, check_labels
from ndsgd_kernels.noisy_labels.relabel import Relabelling, relabel

# The turn comes by this share of the epochs at the latest, so that every sample is trained on.
LATEST_TURN = 0.75
# It also leaves this many epochs for the new targets, where the run is long enough.
EPOCHS_AFTER_TURN = 2
# Clean but hard data gets estimates of a few percent, which are not worth a rollback.
CLEAN_RATE = 0.03
# The trained model takes over as the judge if it predicts this share more of the held-out labels,
# plus two standard errors. A smaller lead can come from having learnt people's mistakes.
LEAST_LEAD = 0.02
# 16 GiB of targets.
MOST_TARGETS = 2**32
BALANCING_STEPS = 5


class Auto(Stateful):
    """Trains on `labels` [N], or [N, T] by token, some of which may be wrong, for `epochs` epochs.

    Use `loss` in place of cross-entropy, and call `end_epoch` after each epoch. Labels of -100 are
    ignored, and `class_weights` [K] weigh the classes as in `F.cross_entropy`.

    A few samples are held out until their loss under the averaged weights stops falling: the
    `turning_point`. The labels are then judged by their neighbours in the model's own features,
    which gives `noise_rate` and `noise_matrix` [K, K], or None and the `reason`. If there is
    noise, the model goes back to its best averaged weights, and `targets` [I, K], the class
    probabilities for each of the I labels, replace the labels. If the labels cannot be judged, a
    warning says why. The last `end_epoch` leaves the averaged weights in the model.
    """

    _version = 2
    _saved = (
        "held_out",
        "held_out_losses",
        "turning_point",
        "noise_rate",
        "noise_matrix",
        "reason",
        "targets",
        "epoch",
        "_rate",
        "_best",
        "_initial",
    )

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        labels: Tensor,
        epochs: int,
        *,
        class_weights: Tensor | None = None,
        seed: int = 0,
        forward: Forward = call_model,
    ) -> None:
        self.labels = check_labels(labels, padded=True)
        counted = self.labels != IGNORE_INDEX
        self._places, self._given = Places(counted), self.labels[counted]
        self._samples = counted.nonzero()[:, 0]
        labelled = self._samples.unique().cpu()
        samples, classes = len(labelled), int(self._given.max()) + 1
        if samples < 5:
            raise ValueError(f"labels must cover at least 5 samples, got {samples}")
        if max(len(self._given), classes) * classes > MOST_TARGETS:
            raise ValueError(
                f"{len(self._given)} labels in {classes} classes need more than {MOST_TARGETS} "
                "targets; attach(model, optimizer) keeps none"
            )
        if epochs < 1:
            raise ValueError(f"epochs must be at least 1, got {epochs}")
        self.model, self.epochs, self.forward = model, epochs, forward
        self.class_weights = class_weights
        order = torch.randperm(samples, generator=torch.Generator().manual_seed(seed))
        held = min(max(samples // 10, 200), samples // 5, 2000) if epochs > 1 else 0
        self.held_out = torch.zeros(len(self.labels), dtype=torch.bool)
        self.held_out[labelled] = order < held
        self.held_out_losses: list[float] = []
        self.turning_point: int | None = None if held else 0
        self.noise_rate: float | None = None
        self.noise_matrix: Tensor | None = None
        self.reason: str | None = "the turn has not come yet"
        self.targets: Tensor | None = None
        self.epoch = 0
        self._rate = 0.0  # the estimate of the noise, even if too rough to report
        self._best: dict[str, Any] = {}
        is_lazy = any(map(nn.parameter.is_lazy, model.parameters()))
        self._initial = copy_weights(model) if held and not is_lazy else {}
        last = optimizer[-1] if isinstance(optimizer, Sequence) else optimizer
        self._average = WeightAverage(model, last)
        if not held:
            self._keep_labels("it judges them between two epochs, and epochs is 1", depth=1)

    def loss(self, logits: Tensor, index: Tensor) -> Tensor:
        """The mean loss of logits [B, K] or [B, T, K] for the samples at `index` [B]."""
        self._move_to(logits.device)
        places = self._places.of(logits, index)
        counts, logits = places >= 0, logits.flatten(0, -2).to(accumulator(logits.dtype))
        targets = self._given[places] if self.targets is None else self.targets[places].to(logits)
        by_class = None if self.class_weights is None else self.class_weights.to(logits)
        losses = F.cross_entropy(logits, targets, by_class, reduction="none")
        weights = counts.to(logits)
        if by_class is not None:
            weights *= by_class[targets] if self.targets is None else targets @ by_class
        if self.turning_point is None:
            counts &= ~self.held_out[self._samples[places]]
        return losses.where(counts, 0).sum() / weights.sum().clamp(min=1e-30)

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

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") == 1:
            rate = state.get("noise_rate")
            reason = "the labels had not been judged when the state was saved"
            state = {**state, "version": 2, "rate": rate or 0.0, "initial": {}}
            state["reason"] = reason if rate is None else None
        super().load_state_dict(state)
        self._average.load_state_dict(state["average"])

    def _watch(self, loader: Iterable[Any]) -> None:
        epoch = self.epoch + 1
        judges = (self.labels != IGNORE_INDEX).cpu()
        judges[~self.held_out.cpu()] = False
        with self._average.applied():
            logits, seen = self._predict(loader, Places(judges))
            check_labels(self._given, logits.shape[1])
            if not seen.any():
                raise ValueError("loader must give the whole training set")
            given = self._given[self.held_out[self._samples]]
            loss = F.cross_entropy(logits[seen], given[seen]).item()
            if loss < min(self.held_out_losses, default=math.inf):
                hits = (logits.argmax(1) == given) & seen
                self._best = {"epoch": epoch, "weights": copy_weights(self.model), "hits": hits}
        # A model that has yet to beat the labels' frequencies may be slow to start.
        blind_loss = -(self._given.bincount() / len(self._given))[given[seen]].log().mean().item()
        has_learnt = min([loss, *self.held_out_losses]) < blind_loss
        stalled = epoch - self._best["epoch"]
        latest = min(LATEST_TURN * self.epochs, self.epochs - EPOCHS_AFTER_TURN)
        if (has_learnt and stalled >= max(2, self.epochs // 10)) or epoch + 1 > latest:
            self._turn(loader, is_learning=not stalled)
            self.turning_point, self._best, self._initial = epoch, {}, {}
        self.held_out_losses.append(loss)

    def _turn(self, loader: Iterable[Any], is_learning: bool) -> None:
        found, seen = self._judge(loader)
        self.reason, self._rate = found.reason, found.rate
        if found.reason is None:
            self.noise_rate, self.noise_matrix = found.rate, found.matrix()
        # Rough targets beat labels that are being memorised, but not those still being learnt.
        is_usable = found.judgement.has_skill and not (is_learning and found.judgement.reason)
        if is_usable and found.rate > CLEAN_RATE:
            self.targets = found.targets().to(seen.device)
            if not seen.all():
                judged, self.targets = self.targets, F.one_hot(self._given, found.classes).float()
                self.targets[seen] = judged
            self.model.load_state_dict(self._best["weights"])
            self._average.restart()
        elif found.reason:
            self._keep_labels(found.reason + ", and it is still learning" * is_learning, depth=3)

    def _judge(self, loader: Iterable[Any]) -> tuple[Relabelling, Tensor]:
        """The better of two judgements, and the labels [I] that it covers.

        Features from before training have seen no label, so every sample can measure the noise.
        Those of the best epoch may know more, but have begun to memorise.
        """
        held_out = self.held_out[self._samples]
        if self._initial:
            view = self._view(loader, self._initial)
            found = relabel(view, self._given)
            if not found.judgement.reason:
                hits = torch.zeros_like(view.seen)
                hits[view.seen] = found.hits().to(hits)
                lead = self._best["hits"].to(hits).int() - hits[held_out].int()
                if lead.sum() <= LEAST_LEAD * len(lead) + 2 * lead.abs().sum().sqrt():
                    return found, view.seen
        view = self._view(loader, self._best["weights"])
        return relabel(view, self._given, held_out), view.seen

    def _view(self, loader: Iterable[Any], weights: dict[str, Tensor]) -> View:
        own = copy_weights(self.model)
        try:
            self.model.load_state_dict(weights)
            untrained = weights is self._initial
            return view_samples(self.model, loader, self.forward, self._places, untrained=untrained)
        finally:
            self.model.load_state_dict(own)

    def _keep_labels(self, reason: str, depth: int) -> None:
        """Warn from the user's line, which is `depth` calls above this one's caller."""
        self.reason = reason
        warnings.warn(f"Auto keeps the labels as they are, because {reason}", stacklevel=depth + 2)

    def _refine(self, loader: Iterable[Any]) -> None:
        """Move the targets towards the predictions, so that their errors are not memorised either.

        The pace falls with time, and is slow under little noise, where labels are worth more.
        """
        with self._average.applied():
            logits, seen = self._predict(loader, self._places)
        assert self.targets is not None
        assert self.turning_point is not None
        # Each class keeps its total (Sinkhorn's scaling), or one would slowly swallow another.
        predicted = logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=-30).exp_()
        totals, scales = seen.float() @ self.targets + 1e-6, torch.ones_like(predicted[0])
        for _ in range(BALANCING_STEPS):
            scales = totals / ((seen / (predicted @ scales)) @ predicted)
        predicted.mul_(scales).div_(predicted.sum(1, keepdim=True))
        pace = self._rate / math.sqrt(self.epoch + 1 - self.turning_point)
        self.targets.lerp_(predicted, pace * seen[:, None].float())

    def _predict(self, loader: Iterable[Any], places: Places) -> tuple[Tensor, Tensor]:
        logits, seen = predict_samples(self.model, loader, self.forward, places)
        if not logits.sum().isfinite():
            raise FloatingPointError("the model's logits are not finite: training has diverged")
        self._move_to(logits.device)
        return logits, seen

    def _move_to(self, device: torch.device) -> None:
        for name in ("_given", "_samples", "held_out", "targets", "class_weights"):
            if (tensor := getattr(self, name)) is not None:
                setattr(self, name, tensor.to(device))
