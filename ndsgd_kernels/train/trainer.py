"""The training loop: one model, one method, one epoch at a time."""

import math
import time
from typing import Any

import torch
from torch import Tensor, nn

import ndsgd_kernels as nk
from ndsgd_kernels.common import ranks
from ndsgd_kernels.train import Diverged, InputError
from ndsgd_kernels.train.batches import Batches
from ndsgd_kernels.train.config import MODELS, VECTOR_MODELS, Config
from ndsgd_kernels.train.dataset import Dataset
from ndsgd_kernels.train.encoding.pretrained import load_encoder
from ndsgd_kernels.train.files import reading
from ndsgd_kernels.train.launch import World
from ndsgd_kernels.train.methods import METHODS, Setup
from ndsgd_kernels.train.models import build_fine_tuned, build_model

CRITICAL_SAMPLES = 500
# A new head must learn in the few steps that leave an encoder nearly as it was.
HEAD_SPEEDUP = {"adam": 200, "sgd": 10}
# A lone linear layer bears a higher rate, which was worth 4 points on 300 noisy samples.
PROBE_SPEEDUP = 4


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
        self.model_name = _model_name(config, data)

        is_probe = (
            self.model_name == "linear" and config.optimizer == "adam" and not config.fine_tune
        )
        self.base_lr = config.lr or config.base_lr * (PROBE_SPEEDUP if is_probe else 1)

        torch.backends.cudnn.deterministic = True  # A resumed run must repeat an unbroken one.
        torch.manual_seed(config.seed_for("weights"))
        self._check(x)
        self.model = _new_model(self.model_name, data)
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
        setup = Setup(config, data, self.model, self.optimizer, labels, matrix)
        self.method = METHODS[config.method](setup)
        self.parts |= self.method.parts
        self.train = Batches(x, labels, world, config.augment)
        self.test = Batches(data.test.x, data.test.y, world)
        self.replicated: nn.Module = self.model
        if world.size > 1:
            # Encoders carry parameters from their pretraining, such as a mask token.
            self.replicated = nn.parallel.DistributedDataParallel(
                self.model, find_unused_parameters=config.fine_tune
            )

    def run_epoch(self) -> dict[str, float]:
        config, epoch, start = self.config, len(self.history) + 1, time.perf_counter()
        torch.manual_seed(config.seed_for("dropout", epoch, self.world.rank))
        lr = self.base_lr * 0.1 ** sum(epoch > drop for drop in config.lr_drops)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("speedup", 1)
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
        mean_loss, accuracy = (
            ranks.total(torch.stack([loss_sum, hits]).double()) / len(self.train.y)
        ).tolist()
        if not math.isfinite(mean_loss):
            raise Diverged(f"training diverged in epoch {len(self.history) + 1}: lower --lr")
        return {"train_loss": mean_loss, "train_accuracy": accuracy}

    def _test_accuracy(self) -> float:
        hits = torch.zeros((), dtype=torch.long, device=self.world.device)
        with nk.evaluating(self.model):
            for x, y, _ in self.test:
                hits += (self.model(x).argmax(1) == y).sum()
        return int(ranks.total(hits)) / len(self.test.y)

    def _critical_ratio(self) -> float:
        x = self.train.x
        generator = torch.Generator().manual_seed(self.config.seed_for("critical"))
        sample = x[torch.randperm(len(x), generator=generator)[:CRITICAL_SAMPLES]].float()
        data_range = float(x.max()) - float(x.min())
        return nk.critical_sample_ratio(self.model, sample, data_range, generator=generator)

    def _check(self, x: Tensor) -> None:
        if self.config.augment and x.ndim == 2:
            raise InputError("--augment needs images, and with an encoder also --fine-tune")
        if self.config.csr and x.dtype == torch.long:
            raise InputError("--csr cannot move the tokens of a text by small steps")
        smallest = len(x) // math.ceil(len(x) / self.config.batch_size) // self.world.size
        needed = 1 if self.model_name in VECTOR_MODELS else 2
        if smallest < needed or len(x) < 3 * self.world.size:
            raise InputError(
                f"--batch-size {self.config.batch_size} on {len(x)} samples leaves a process "
                f"batches of {smallest}; {self.model_name} needs {needed}, and LID needs 3 samples"
            )


def _model_name(config: Config, data: Dataset) -> str:
    if config.model in MODELS:
        return config.model
    if data.encoding.get("kind") == "pretrained":
        return "linear"
    return "mlp" if data.train.x.ndim == 2 else "cnn"


def _new_model(name: str, data: Dataset) -> nn.Sequential:
    x, classes = data.train.x, len(data.classes)
    if data.is_fine_tuned:
        encoder = load_encoder(data.encoding)
        with reading(f"the samples with {data.encoding['encoder']}"), torch.no_grad():
            width = encoder(x[:1]).shape[1]
        return build_fine_tuned(encoder, width, classes)
    model = build_model(name, x.shape[1:], classes)
    model[0].fit(x, weighted="weights" in data.encoding)  # type: ignore[operator]
    return model


def _optimizer(config: Config, model: nn.Sequential) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [{"params": model.parameters()}]
    if config.fine_tune:
        head = {"params": model[-1].parameters(), "speedup": HEAD_SPEEDUP[config.optimizer]}
        groups = [{"params": model[0].parameters()}, head]
    shared: dict[str, Any] = {"lr": config.base_lr, "weight_decay": config.weight_decay}
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, **shared)
    return torch.optim.Adam(groups, fused=True, **shared)
