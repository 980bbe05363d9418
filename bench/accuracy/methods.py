"""The benchmark's columns. Each is plain training with a few things changed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

import ndsgd_kernels as nk
from bench.accuracy.tasks import Task


class Plain:
    """Cross-entropy, with class weights where classes are rare, or the squared error."""

    takes_regression = True

    def __init__(
        self, task: Task, model: nn.Module, optimizer: Optimizer, x: Tensor, targets: Tensor
    ) -> None:
        self.targets = targets
        self.class_weights = 1 / targets.bincount() if task.imbalance > 1 else None

    def loss(self, outputs: Tensor, rows: Tensor) -> Tensor:
        if self.targets.is_floating_point():
            return F.mse_loss(outputs[:, 0], self.targets[rows])
        return F.cross_entropy(outputs, self.targets[rows], self.class_weights)

    def end_epoch(self) -> None:
        pass

    def finish(self) -> dict[str, Any]:
        """What the method chose or found, for the table."""
        return {}


class Attached(Plain):
    def __init__(
        self, task: Task, model: nn.Module, optimizer: Optimizer, x: Tensor, targets: Tensor
    ) -> None:
        super().__init__(task, model, optimizer, x, targets)
        self.clipper = nk.attach(model, optimizer)

    def finish(self) -> dict[str, Any]:
        self.clipper.detach()
        return {"turn": self.clipper.turning_point}


class Auto(Plain):
    takes_regression = False

    def __init__(
        self, task: Task, model: nn.Module, optimizer: Optimizer, x: Tensor, targets: Tensor
    ) -> None:
        super().__init__(task, model, optimizer, x, targets)
        self.auto = nk.Auto(
            model, optimizer, targets, task.epochs, class_weights=self.class_weights
        )
        self.loader = [(x[rows], targets[rows], rows) for rows in torch.arange(len(x)).split(500)]

    def loss(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self.auto.loss(outputs, rows)

    def end_epoch(self) -> None:
        self.auto.end_epoch(self.loader)

    def finish(self) -> dict[str, Any]:
        rate = self.auto.noise_rate
        return {
            "turn": self.auto.turning_point,
            "noise": None if rate is None else round(100 * rate),
        }


METHODS: dict[str, type[Plain]] = {"plain": Plain, "attach": Attached, "auto": Auto}
