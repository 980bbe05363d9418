"""Limited gradient descent (Sun et al., arXiv 1811.08117): early stopping without clean labels."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ndsgd_kernels.common.state import Stateful, copy_weights
from ndsgd_kernels.noisy_labels.evaluation import Forward, call_model, predict_samples
from ndsgd_kernels.noisy_labels.places import Places, check_labels


class LimitedGD(Stateful):
    """Keeps the weights that fit the given labels best relative to a few planted wrong ones.

    Train, by any method, on `labels` [N]: the given ones with a random `share` shifted to the next
    class (`reverse` marks them). Call `end_epoch` after each epoch and `restore` at the end.
    `lors` holds each epoch's LoR, and `best_epoch` the highest one's, counted from 1.
    """

    _saved = ("labels", "reverse", "lors", "best_epoch", "_best")

    def __init__(
        self,
        model: nn.Module,
        labels: Tensor,
        classes: int,
        *,
        share: float = 0.1,
        seed: int = 0,
        forward: Forward = call_model,
    ) -> None:
        labels = check_labels(labels, classes)
        if not 0 < share < 1 or int(share * len(labels)) == 0:
            raise ValueError(f"share must take some of the {len(labels)} samples, got {share}")
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
        self.model, self.forward = model, forward
        self.reverse = (order < int(share * len(labels))).to(labels.device)
        self.labels = (labels + self.reverse) % classes
        self.lors: list[float] = []
        self.best_epoch: int | None = None
        self._best: dict[str, Tensor] | None = None

    def end_epoch(self, loader: Iterable[Any]) -> float:
        """Return LoR: accuracy on the leftover samples over accuracy on the reverse ones.

        `loader` gives the training set with its indices, as `Indexed` does.
        """
        predicted, seen = self._predict(loader)
        fits = predicted == self.labels
        leftover, reverse = fits[seen & ~self.reverse], fits[seen & self.reverse]
        # One added hit keeps the ratio finite, and ordered, while no reverse sample is fitted.
        lor = float(leftover.float().mean() * (len(reverse) + 1) / (reverse.sum() + 1))
        if not self.lors or lor > max(self.lors):
            self.best_epoch, self._best = len(self.lors) + 1, copy_weights(self.model)
        self.lors.append(lor)
        return lor

    def restore(self) -> None:
        """Load the weights of the epoch with the highest LoR."""
        if self._best is None:
            raise RuntimeError("restore needs at least one call of end_epoch")
        self.model.load_state_dict(self._best)

    def relabel(self, loader: Iterable[Any]) -> Tensor:
        """Restore the best weights and return their predictions [N], to train another round on."""
        self.restore()
        predicted, seen = self._predict(loader)
        if not seen.all():
            raise ValueError(f"loader left out {int((~seen).sum())} of the {len(seen)} samples")
        return predicted

    def _predict(self, loader: Iterable[Any]) -> tuple[Tensor, Tensor]:
        places = Places(torch.ones_like(self.reverse))
        logits, seen = predict_samples(self.model, loader, self.forward, places)
        return logits.argmax(1).to(self.labels.device), seen.to(self.labels.device)
