"""Wires the library's methods to the trainer's loop."""

import warnings
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

import ndsgd_kernels as nk
from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.batches import Batches
from ndsgd_kernels.train.config import Config

LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "boot-hard": nk.boot_hard,
    "boot-soft": nk.boot_soft,
    "sce": nk.symmetric_cross_entropy,
}
CORRECTIONS = {"forward": nk.ForwardCorrection, "backward": nk.BackwardCorrection}


class Method:
    """A run's loss, the work after each epoch, and the `parts` that have state."""

    def __init__(
        self,
        config: Config,
        model: nn.Sequential,
        optimizer: Optimizer,
        labels: Tensor,
        matrix: Tensor | None,
    ) -> None:
        self.model = model
        self.parts: dict[str, Any] = {}
        self._loss = LOSSES.get(config.method, F.cross_entropy)
        if config.method == "ndsgd":
            self.parts["ndsgd"] = nk.attach(
                model,
                optimizer,
                max_grad_norm=config.max_grad_norm,
                sigma=config.sigma if config.anneal is None else nk.annealed_sigma(config.anneal),
                seed=config.seed_for("gradient noise"),
            )
        elif config.method == "d2l":
            base_loss = LOSSES.get(config.base_loss, F.cross_entropy)
            d2l = nk.D2L(
                model,
                optimizer,
                model[-2],
                config.epochs,
                warmup=config.warmup,
                base_loss=base_loss,
            )
            self.parts["d2l"], self._loss = d2l, d2l.loss
        elif config.method == "auto":
            seed = config.seed_for("held out")
            self.parts["auto"] = nk.Auto(model, optimizer, labels, config.epochs, seed=seed)
        elif config.needs_matrix and matrix is None:
            warnings.warn(
                f"without --noise or --noise-matrix, {config.method} is plain cross-entropy",
                stacklevel=2,
            )
        elif config.needs_matrix and matrix is not None:
            try:
                self._loss = CORRECTIONS[config.method](matrix).to(labels.device)
            except ValueError as error:
                raise InputError(str(error)) from error

    def loss(self, logits: Tensor, y: Tensor, index: Tensor) -> Tensor:
        if auto := self.parts.get("auto"):
            return auto.loss(logits, index)
        return self._loss(logits, y)

    def end_epoch(self, batches: Batches) -> dict[str, float]:
        """Let the method act, and return its figures for the epoch, LID among them."""
        if d2l := self.parts.get("d2l"):
            return {"lid": d2l.end_epoch(batches), "alpha": d2l.alpha}
        figures = {"lid": nk.layer_lid(self.model, self.model[-2], batches)}
        if auto := self.parts.get("auto"):
            auto.end_epoch(batches)
            if len(auto.held_out_losses) == auto.epoch:
                figures["held_out_loss"] = auto.held_out_losses[-1]
        return figures

    def findings(self) -> dict[str, Any]:
        if d2l := self.parts.get("d2l"):
            return {"turning_point": d2l.turning_point}
        if auto := self.parts.get("auto"):
            return {"turning_point": auto.turning_point, "estimated_noise_rate": auto.noise_rate}
        return {}
