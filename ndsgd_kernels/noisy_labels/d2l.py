"""Dimensionality-driven learning (Ma et al., ICML 2018)."""

import copy
import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from ndsgd_kernels.common.modules import find_layer
from ndsgd_kernels.common.state import Stateful, copy_weights
from ndsgd_kernels.noisy_labels.evaluation import Forward, call_model
from ndsgd_kernels.noisy_labels.layer_lid import layer_lid
from ndsgd_kernels.noisy_labels.places import IGNORE_INDEX


class D2L(Stateful):
    """Trusts the labels less once the LID of `layer`'s output starts to rise.

    Use `loss` in place of cross-entropy, and call `end_epoch` after each of the `epochs` epochs.
    `layer` is the penultimate module, or its name. The turning point is the first epoch after
    `warmup` whose LID exceeds the mean of the previous `window` by two standard deviations;
    until then the loss is `base_loss`. `forward(model, batch)` says how to call the model.

    `lids` holds each epoch's LID, `turning_point` the epoch counted from 1 (None before it), and
    `alpha` the weight of the given label in the target. If there is or can be no turn, a warning
    says why.
    """

    _saved = ("lids", "turning_point", "alpha", "_snapshot")

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        layer: nn.Module | str,
        epochs: int,
        *,
        k: int = 20,
        batches: int = 10,
        batch_size: int = 128,
        window: int = 5,
        warmup: int = 5,
        base_loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
        forward: Forward = call_model,
    ) -> None:
        for name, value, least in (
            ("epochs", epochs, 1),
            ("k", k, 2),
            ("batches", batches, 1),
            ("batch_size", batch_size, k + 1),
            ("window", window, 2),
            ("warmup", warmup, 0),
        ):
            if not value >= least:
                raise ValueError(f"{name} must be at least {least}, got {value}")
        self.model, self.layer, self.epochs = model, find_layer(model, layer), epochs
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self.k, self.batches, self.batch_size = k, batches, batch_size
        self.window, self.warmup = window, warmup
        self.base_loss, self.forward = base_loss, forward
        self.lids: list[float] = []
        self.turning_point: int | None = None
        self.alpha = 1.0
        self._snapshot: dict[str, Any] | None = None
        if self._is_too_short():
            warnings.warn(
                f"D2L cannot act in {epochs} epochs: with warmup={warmup} and window={window}, it "
                f"needs {max(warmup, window) + 2}. Lower both, or use Auto",
                stacklevel=2,
            )

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """The mean cross-entropy with α·y + (1−α)·ŷ, where ŷ is the one-hot prediction."""
        if self.turning_point is None:
            return self.base_loss(logits, y)
        predicted = logits.argmax(1)
        if not y.is_floating_point():
            predicted = torch.where(y == IGNORE_INDEX, y, predicted)
        given, own = F.cross_entropy(logits, y), F.cross_entropy(logits, predicted)
        return self.alpha * given + (1 - self.alpha) * own

    def end_epoch(self, loader: Iterable[Any]) -> float:
        """Measure and return the LID of `loader`'s first samples; roll back and set α if due.

        Under torch.distributed every rank calls this, and all use the mean over the ranks.
        """
        lid = layer_lid(
            self.model,
            self.layer,
            loader,
            k=self.k,
            batches=self.batches,
            batch_size=self.batch_size,
            forward=self.forward,
        )
        earlier = [value for value in self.lids if math.isfinite(value)]
        self.lids.append(lid)
        epoch = len(self.lids)
        if self.turning_point is None:
            if self._snapshot is not None and self._jumps(lid, earlier):
                self._roll_back(self._snapshot)
                self.turning_point, self._snapshot = epoch, None
            elif epoch >= self.warmup and epoch >= self.window:
                self._snapshot = {
                    "model": copy_weights(self.model),
                    "optimizer": copy.deepcopy([state.get(p, {}) for state, p in self._slots()]),
                }
        if self.turning_point is not None and math.isfinite(lid):
            self.alpha = math.exp(-epoch / self.epochs * lid / min(earlier))
        if epoch == self.epochs and self.turning_point is None and not self._is_too_short():
            cause = "never rose" if earlier else "could not be measured"
            warnings.warn(f"D2L never changed the loss, because the LID {cause}", stacklevel=2)
        return lid

    def _is_too_short(self) -> bool:
        return self.epochs < max(self.warmup, self.window) + 2

    def _jumps(self, lid: float, earlier: list[float]) -> bool:
        recent = earlier[-self.window :]
        if len(recent) < self.window:
            return False
        return lid > statistics.fmean(recent) + 2 * statistics.pstdev(recent)

    def _slots(self) -> list[tuple[dict[Tensor, Any], Tensor]]:
        return [
            (optimizer.state, parameter)
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]

    @torch.no_grad()
    def _roll_back(self, snapshot: dict[str, Any]) -> None:
        # Optimizer.load_state_dict would replace the tensors and bring back the old learning rate.
        self.model.load_state_dict(snapshot["model"])
        saved_states: Iterator[dict[str, Any]] = iter(snapshot["optimizer"])
        for state, parameter in self._slots():
            saved, current = next(saved_states, {}), state.pop(parameter, {})
            for name, value in saved.items():
                if torch.is_tensor(value) and torch.is_tensor(current.get(name)):
                    saved[name] = current[name].copy_(value)
            if saved:
                state[parameter] = saved
