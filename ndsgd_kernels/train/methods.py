"""Wires the library's methods to the trainer's loop, one class for each."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

import ndsgd_kernels as nk
from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.batches import Batches
from ndsgd_kernels.train.config import FIXED_NDSGD, Config
from ndsgd_kernels.train.dataset import Dataset

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Setup:
    config: Config
    data: Dataset
    model: nn.Sequential
    optimizer: Optimizer
    labels: Tensor  # those to train on, on the model's device
    matrix: Tensor | None


class Method:
    """Trains on a loss of logits and labels. `parts` holds what a checkpoint must keep."""

    def __init__(self, run: Setup, criterion: Loss = F.cross_entropy) -> None:
        self.model, self.criterion = run.model, criterion
        self.parts: dict[str, Any] = {}

    def loss(self, logits: Tensor, y: Tensor, index: Tensor) -> Tensor:
        return self.criterion(logits, y)

    def end_epoch(self, batches: Batches) -> dict[str, float]:
        """Let the method act, and return its figures for the epoch, LID among them."""
        return {"lid": nk.layer_lid(self.model, self.model[-2], batches)}

    def findings(self) -> dict[str, Any]:
        return {}


class Corrected(Method):
    def __init__(self, run: Setup, correction: Callable[[Tensor], nn.Module]) -> None:
        super().__init__(run)
        if run.matrix is None:
            message = (
                f"without --noise or --noise-matrix, {run.config.method} is plain cross-entropy"
            )
            warnings.warn(message, stacklevel=2)
            return
        try:
            self.criterion = correction(run.matrix).to(run.labels.device)
        except ValueError as error:
            raise InputError(str(error)) from error


class NDSGD(Method):
    def __init__(self, run: Setup) -> None:
        super().__init__(run)
        config = run.config
        sigma = config.sigma if config.anneal is None else nk.annealed_sigma(config.anneal)
        given = {"max_grad_norm": config.max_grad_norm, "sigma": sigma}
        settings: dict[str, Any] = {name: v for name, v in given.items() if v is not None}
        self.is_automatic = not settings
        if settings:
            settings = FIXED_NDSGD | settings
        seed = config.seed_for("gradient noise")
        self.clipper = nk.attach(run.model, run.optimizer, seed=seed, **settings)
        self.parts["ndsgd"] = self.clipper
        self.steps_an_epoch = math.ceil(len(run.labels) / config.batch_size)

    def end_epoch(self, batches: Batches) -> dict[str, float]:
        figures = super().end_epoch(batches)
        if self.is_automatic:
            figures |= {"max_grad_norm": self.clipper.max_grad_norm, "sigma": self.clipper.sigma}
        return figures

    def findings(self) -> dict[str, Any]:
        step = self.clipper.turning_point
        return {"turning_point": step and math.ceil(step / self.steps_an_epoch)}


class D2L(Method):
    def __init__(self, run: Setup) -> None:
        config, model = run.config, run.model
        base_loss = nk.symmetric_cross_entropy if config.base_loss == "sce" else F.cross_entropy
        self.d2l = nk.D2L(
            model,
            run.optimizer,
            model[-2],
            config.epochs,
            warmup=config.warmup,
            base_loss=base_loss,
        )
        super().__init__(run, self.d2l.loss)
        self.parts["d2l"] = self.d2l

    def end_epoch(self, batches: Batches) -> dict[str, float]:
        return {"lid": self.d2l.end_epoch(batches), "alpha": self.d2l.alpha}

    def findings(self) -> dict[str, Any]:
        return {"turning_point": self.d2l.turning_point}


class Auto(Method):
    def __init__(self, run: Setup) -> None:
        super().__init__(run)
        seed = run.config.seed_for("held out")
        self.auto = nk.Auto(run.model, run.optimizer, run.labels, run.config.epochs, seed=seed)
        self.parts["auto"] = self.auto
        self.checked = torch.from_numpy(run.data.source.checked[run.data.train.rows]).nonzero()[
            :, 0
        ]

    def loss(self, logits: Tensor, y: Tensor, index: Tensor) -> Tensor:
        return self.auto.loss(logits, index)

    def end_epoch(self, batches: Batches) -> dict[str, float]:
        figures = super().end_epoch(batches)
        self.auto.end_epoch(batches)
        # What a person has decided is not overruled.
        if (targets := self.auto.targets) is not None:
            given = self.auto.labels[self.checked]
            targets[self.checked] = F.one_hot(given, targets.shape[1]).to(targets)
        if len(self.auto.held_out_losses) == self.auto.epoch:
            figures["held_out_loss"] = self.auto.held_out_losses[-1]
        return figures

    def findings(self) -> dict[str, Any]:
        auto = self.auto
        return {"turning_point": auto.turning_point, "estimated_noise_rate": auto.noise_rate}


METHODS: dict[str, Callable[[Setup], Method]] = {
    "auto": Auto,
    "ce": Method,
    "ndsgd": NDSGD,
    "d2l": D2L,
    "forward": partial(Corrected, correction=nk.ForwardCorrection),
    "backward": partial(Corrected, correction=nk.BackwardCorrection),
    "boot-hard": partial(Method, criterion=nk.boot_hard),
    "boot-soft": partial(Method, criterion=nk.boot_soft),
    "sce": partial(Method, criterion=nk.symmetric_cross_entropy),
}
