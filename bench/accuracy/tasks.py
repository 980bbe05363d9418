"""The tasks. The defaults were designed on those in `DESIGN`, and only measured on the others."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

import ndsgd_kernels as nk
from bench.accuracy import sets
from bench.accuracy.sets import Data


def mlp(x: Tensor, outputs: int) -> nn.Module:
    hidden = [nn.Linear(x[0].numel(), 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, outputs))


def cnn(x: Tensor, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, width in ((x.shape[1], 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, width, 3, 2, 1), nn.GroupNorm(4, width), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(64 * 4 * 4, 128), nn.ReLU(), nn.Linear(128, outputs)]
    return nn.Sequential(*layers, *head)


def resnet18(_: Tensor, outputs: int) -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=outputs)


@dataclass(frozen=True)
class Task:
    source: Callable[[Path], Data]
    rows: int
    noise: str = "clean"  # or "symmetric", "pair", "shuffled" targets, or a set of CIFAR-10N's
    rate: float = 0.0  # of the simulated kinds
    network: Callable[[Tensor, int], nn.Module] = mlp
    epochs: int = 40
    sgd: bool = False  # with momentum 0.9, in place of Adam
    lr: float = 1e-3
    batch: int = 128
    imbalance: int = 1  # how many times rarer the second half of the classes is
    test_rows: int = sets.TEST_ROWS

    def load(self, root: Path, seed: int) -> tuple[Data, Tensor]:
        """The data, and the targets [N] to train on."""
        x, y, x_test, y_test = self.source(root)
        generator = torch.Generator().manual_seed(seed)
        rows = torch.arange(len(y))
        if self.imbalance > 1:
            rows = rows[(y <= y.max() // 2) | (rows % self.imbalance == 0)]
        rows = rows[: self.rows]
        data = Data(x[rows], y[rows], x_test[: self.test_rows], y_test[: self.test_rows])
        if self.noise == "clean":
            return data, data.y
        if self.noise == "shuffled":
            is_wrong = torch.rand(len(rows), generator=generator) < self.rate
            return data, data.y[torch.randperm(len(rows), generator=generator)].where(
                is_wrong, data.y
            )
        if self.noise in ("symmetric", "pair"):
            matrix = nk.noise_matrix(self.noise, int(y.max()) + 1, self.rate)
            return data, nk.corrupt_labels(data.y, matrix, generator)
        return data, sets.crowd_labels(root, self.noise)[rows]

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.sgd:
            return torch.optim.SGD(model.parameters(), self.lr, momentum=0.9, fused=True)
        return torch.optim.Adam(model.parameters(), self.lr, fused=True)


_FINE_TUNE = {"network": resnet18, "epochs": 4, "batch": 64, "test_rows": 2000}

DESIGN = {
    "mnist-clean": Task(sets.mnist, 4000),
    "mnist-symmetric": Task(sets.mnist, 4000, "symmetric", 0.4),
    "mnist-pair-sgd": Task(sets.mnist, 4000, "pair", 0.3, sgd=True, lr=0.03),
    "mnist-rare-symmetric": Task(sets.mnist, 4000, "symmetric", 0.3, imbalance=12),
    "news-clean": Task(sets.news_tfidf, 4000),
    "news-symmetric": Task(sets.news_tfidf, 4000, "symmetric", 0.3),
    "dinov2-worst": Task(sets.dinov2, 5000, "worse_label"),
    "dinov2-worst-4": Task(sets.dinov2, 10_000, "worse_label", epochs=4),
    "resnet-worst-4": Task(sets.cifar, 1500, "worse_label", **_FINE_TUNE),
    "friedman-shuffled": Task(sets.friedman, 1000, "shuffled", 0.3, batch=32),
}
HELD_OUT = {
    "mnist-rare-clean": Task(sets.mnist, 4000, imbalance=12),
    "cifar-worst": Task(sets.cifar, 4000, "worse_label", network=cnn, epochs=20, test_rows=3000),
    "dinov2-random-sgd": Task(sets.dinov2, 5000, "random_label1", sgd=True, lr=0.03),
    "minilm-pair": Task(sets.news_minilm, 4000, "pair", 0.3),
    "minilm-clean-4": Task(sets.news_minilm, 4000, epochs=4),
    "resnet-clean-4": Task(sets.cifar, 1500, **_FINE_TUNE),
    "friedman-clean": Task(sets.friedman, 1000, batch=32),
}
# The NDSGD report's experiment, with a smaller network. They run only when named.
LONG = {
    f"all-mnist-{percent}": Task(
        sets.mnist, 60_000, "pair", percent / 100, cnn, 20, test_rows=10_000
    )
    for percent in (20, 30)
}
TASKS = DESIGN | HELD_OUT | LONG
