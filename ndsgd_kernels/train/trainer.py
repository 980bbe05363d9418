"""The training loop: one model, one method, one epoch at a time."""

import math
import time
from typing import Any

import torch
from torch import Tensor, nn

import ndsgd_kernels as nk
from ndsgd_kernels.train import Diverged, InputError
from ndsgd_kernels.train.batches import Batches
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data import Dataset
from ndsgd_kernels.train.launch import World
from ndsgd_kernels.train.methods import Method
from ndsgd_kernels.train.models import build_model

CRITICAL_SAMPLES = 500


class Trainer:
    """Each epoch's randomness comes from the seed and its number, so `state_dict` holds none."""

    def __init__(
        self,
        config: Config,
        data: Dataset,
        matrix: Tensor | None,
        world: World,
        relabelled: Tensor | None = None,
    ) -> None:
        self.config, self.world = config, world
        self.history: list[dict[str, float]] = []
        x, labels, classes = data.train.x, data.train.y.to(world.device), len(data.classes)
        self.model_name = config.model or ("mlp" if x.ndim == 2 else "cnn")

        torch.backends.cudnn.deterministic = True  # A resumed run must repeat an unbroken one.
        torch.manual_seed(config.seed_for("weights"))
        self.model = build_model(self.model_name, x.shape[1:], classes)
        self._check(x)
        self.model[0].fit(x)  # type: ignore[operator]
        self.model.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = _optimizer(config, self.model)
        self.audit = nk.LabelAudit(labels, classes)
        self.parts: dict[str, Any] = {
            "model": self.model,
            "optimizer": self.optimizer,
            "audit": self.audit,
        }
        if relabelled is not None:
            labels = relabelled.to(world.device)
        if config.lgd:
            seed, share = config.seed_for("reverse"), max(0.1, 1.5 / len(x))
            self.parts["lgd"] = nk.LimitedGD(self.model, labels, classes, share=share, seed=seed)
            labels = self.parts["lgd"].labels
        self.method = Method(config, self.model, self.optimizer, labels, matrix)
        self.parts |= self.method.parts
        self.train = Batches(x, labels, world, config.augment)
        self.test = Batches(data.test.x, data.test.y, world)
        self.replicated = (
            nn.parallel.DistributedDataParallel(self.model) if world.size > 1 else self.model
        )

    def run_epoch(self) -> dict[str, float]:
        config, epoch, start = self.config, len(self.history) + 1, time.perf_counter()
        torch.manual_seed(config.seed_for("dropout", epoch, self.world.rank))
        for group in self.optimizer.param_groups:
            group["lr"] = config.base_lr * 0.1 ** sum(epoch > drop for drop in config.lr_drops)
        figures = {"epoch": epoch, **self._fit(config.seed_for("order", epoch))}
        self.audit.end_epoch()
        figures |= self.method.end_epoch(self.train)
        if lgd := self.parts.get("lgd"):
            figures["lor"] = lgd.end_epoch(self.train)
            if epoch == config.epochs:
                lgd.restore()
        if config.csr:
            figures["csr"] = self._critical_ratio()
        figures["test_accuracy"] = self._test_accuracy()
        figures["seconds"] = time.perf_counter() - start
        self.history.append(figures)
        return figures

    def findings(self) -> dict[str, Any]:
        lgd = self.parts.get("lgd")
        return self.method.findings() | ({"lgd_epoch": lgd.best_epoch} if lgd else {})

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history} | {
            name: part.state_dict() for name, part in self.parts.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = state["history"]
        for name, part in self.parts.items():
            part.load_state_dict(state[name])

    def _fit(self, seed: int) -> dict[str, float]:
        loss_sum, hits = torch.zeros(2, device=self.world.device)
        for x, y, index in self.train.training(self.config.batch_size, seed):
            self.optimizer.zero_grad()
            logits = self.replicated(x)
            loss = self.method.loss(logits, y, index)
            loss.backward()
            self.optimizer.step()
            self.audit.record(logits, index)
            loss_sum = loss_sum + loss.detach() * len(y)
            hits = hits + (logits.argmax(1) == y).sum()
        mean_loss, accuracy = (t / len(self.train.y) for t in self.world.total(loss_sum, hits))
        if not math.isfinite(mean_loss):
            raise Diverged(f"training diverged in epoch {len(self.history) + 1}: lower --lr")
        return {"train_loss": mean_loss, "train_accuracy": accuracy}

    def _test_accuracy(self) -> float:
        with nk.evaluating(self.model):
            hits = sum((self.model(x).argmax(1) == y).sum() for x, y, _ in self.test)
        return self.world.total(hits)[0] / len(self.test.y)

    def _critical_ratio(self) -> float:
        x = self.train.x
        generator = torch.Generator().manual_seed(self.config.seed_for("critical"))
        sample = x[torch.randperm(len(x), generator=generator)[:CRITICAL_SAMPLES]].float()
        data_range = float(x.max()) - float(x.min())
        return nk.critical_sample_ratio(self.model, sample, data_range, generator=generator)

    def _check(self, x: Tensor) -> None:
        if self.config.augment and x.ndim == 2:
            raise InputError("--augment needs images, and the data holds vectors")
        smallest = len(x) // math.ceil(len(x) / self.config.batch_size) // self.world.size
        needed = 1 if self.model_name.startswith("mlp") else 2
        if smallest < needed or len(x) < 3 * self.world.size:
            raise InputError(
                f"--batch-size {self.config.batch_size} on {len(x)} samples leaves a process "
                f"batches of {smallest}; {self.model_name} needs {needed}, and LID needs 3 samples"
            )


def _optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": config.base_lr, "weight_decay": config.weight_decay}
    if config.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), momentum=0.9, **shared)
    return torch.optim.Adam(model.parameters(), fused=True, **shared)
