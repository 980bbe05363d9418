"""The settings of a run, which are also the command's options, and the papers' protocols."""

import zlib
from dataclasses import dataclass, field, fields
from typing import Any

from ndsgd_kernels.train import InputError

METHODS = ("auto", "ce", "ndsgd", "d2l", "forward", "backward", "boot-hard", "boot-soft", "sce")
VECTOR_MODELS = ("linear", "mlp", "mlp-news")
MODELS = (*VECTOR_MODELS, "cnn-small", "cnn", "cnn-svhn", "cnn-cifar", "cnn9", "resnet44")
DATASETS = ("mnist", "fashion-mnist", "svhn", "cifar10", "cifar100")
NOISE_KINDS = ("symmetric", "pair", "permutation", "matrix")
TUNED = ("max_grad_norm", "sigma", "anneal", "lr", "batch_size")
# The format of a run folder. Version 1 also had other defaults, which its runs keep.
VERSION = 2


def _option(default: Any, kind: type, text: str, **limits: Any) -> Any:
    """A setting with its help text; `limits` are `choices`, or `least`, `above` and `most`.

    A setting whose default is a tuple takes any number of values of its `kind`.
    """
    return field(default=default, metadata={"kind": kind, "help": text, **limits})


@dataclass(frozen=True)
class Config:
    data: str = _option("", str, "a folder per class, a table, an .npz or a torchvision root")
    dataset: str | None = _option(None, str, "which of a root's data sets", choices=DATASETS)
    download: bool = _option(False, bool, "let torchvision fetch --dataset into --data")
    label: str = _option("label", str, "the table's column of labels")
    columns: tuple[str, ...] = _option((), str, "the table's inputs; else all that look useful")
    ignore: tuple[str, ...] = _option((), str, "columns of the table to leave out")
    images: str | None = _option(None, str, "folder that the table's image paths start from")
    unlabelled: tuple[str, ...] = _option((), str, "further labels that mean 'no label'")
    exact_labels: bool = _option(False, bool, "make a class of every label, as it is written")
    splits: bool = _option(True, bool, "take folders or a column like train and test for splits")
    encoding: tuple[str, ...] = _option((), str, "of the text files, such as cp1250; else detected")
    fixes: str | None = _option(None, str, "a suspects.csv with its fix column filled in")
    model: str | None = _option(
        None, str, f"a pretrained encoder's hub name or folder, or one of {', '.join(MODELS)}"
    )
    image_size: int | None = _option(None, int, "side that image files get", least=1)
    fine_tune: bool = _option(False, bool, "train the encoder too: 5 epochs in batches of 32")
    train_size: int | None = _option(None, int, "train on a random subset this large", least=5)
    noise: float = _option(0.0, float, "share of training labels to corrupt", least=0, most=1)
    noise_kind: str = _option("symmetric", str, "where corrupted labels go", choices=NOISE_KINDS)
    noise_matrix: str | None = _option(None, str, ".npy or .csv of P[true class, given label]")
    method: str = _option("auto", str, "how to deal with wrong labels", choices=METHODS)
    epochs: int = _option(40, int, "passes over the training set", least=1)
    batch_size: int = _option(128, int, "samples per step over all ranks: NDSGD's G", least=1)
    optimizer: str = _option("adam", str, "sgd has momentum 0.9", choices=("adam", "sgd"))
    lr: float | None = _option(
        None, float, "by the optimizer and the model; usually 0.0005", above=0, most=1e6
    )
    lr_drops: tuple[int, ...] = _option((), int, "epochs after which the rate falls tenfold")
    weight_decay: float = _option(0.0, float, "L2 penalty", least=0, most=1e6)
    augment: bool = _option(False, bool, "shift and flip the images at random")
    max_grad_norm: float | None = _option(None, float, "NDSGD's C; else automatic", above=0)
    sigma: float | None = _option(None, float, "NDSGD's σ; else automatic", least=0, most=1e6)
    anneal: float | None = _option(None, float, "α of NDSGD's σ² = α/(1+t)^0.55", least=0, most=1e6)
    base_loss: str = _option("ce", str, "D2L's loss before the turn", choices=("ce", "sce"))
    warmup: int = _option(5, int, "epochs in which D2L does not turn", least=0)
    lgd: bool = _option(False, bool, "keep the epoch that limited gradient descent picks")
    lgd_rounds: int = _option(1, int, "with --lgd, relabel and train this many times", least=1)
    csr: bool = _option(False, bool, "track the critical sample ratio (slow)")
    tsne: bool = _option(False, bool, "draw a t-SNE of two classes' final features")
    seed: int = _option(0, int, "decides everything random", least=0, most=2**32 - 1)
    # No option. A run that began under version 1 reads its data as then, or it could not resume.
    began_under: int = VERSION

    def __post_init__(self) -> None:
        for setting in fields(self):
            if isinstance(setting.default, tuple):
                object.__setattr__(self, setting.name, tuple(getattr(self, setting.name)))
            _check(flag(setting.name), getattr(self, setting.name), setting.metadata)
        if self.noise_kind == "matrix" and not self.noise_matrix:
            raise InputError("--noise-kind matrix needs --noise-matrix")
        if self.noise_matrix and self.noise:
            raise InputError("--noise-matrix sets the noise rates itself: leave out --noise")
        if self.noise_matrix and self.noise_kind != "matrix" and not self.needs_matrix:
            raise InputError("--noise-matrix needs --noise-kind matrix, or a method that corrects")
        if self.download and not self.dataset:
            raise InputError("--download needs --dataset")
        if self.lgd_rounds > 1 and not self.lgd:
            raise InputError("--lgd-rounds needs --lgd")
        if self.fine_tune and self.model in MODELS:
            raise InputError(f"--fine-tune needs a pretrained encoder, not --model {self.model}")

    @property
    def needs_matrix(self) -> bool:
        return self.method in ("forward", "backward")

    @property
    def base_lr(self) -> float:
        # Adam at 5e-5 gave DINOv2 twice the training loss that 1e-5 did.
        rates = {"adam": 1e-5, "sgd": 1e-3} if self.fine_tune else {"adam": 5e-4, "sgd": 0.1}
        return self.lr or rates[self.optimizer]

    def seed_for(self, *purpose: object) -> int:
        """A seed for each use, so that the subset, the noise and the order are unrelated."""
        return zlib.crc32(repr((self.seed, *purpose)).encode())


OPTIONS = [setting for setting in fields(Config) if setting.metadata]
# The options up to the model's say what the samples are, and are all that `ndsgd audit` takes.
DATA_OPTIONS = OPTIONS[: [setting.name for setting in OPTIONS].index("fine_tune")]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check(name: str, value: Any, limits: Any) -> None:
    if value is None:
        return
    if "choices" in limits and value not in limits["choices"]:
        raise InputError(f"{name} must be one of {', '.join(limits['choices'])}, got {value!r}")
    if "least" in limits and not value >= limits["least"]:
        raise InputError(f"{name} must be at least {limits['least']}, got {value}")
    if "above" in limits and not value > limits["above"]:
        raise InputError(f"{name} must be above {limits['above']}, got {value}")
    if "most" in limits and not value <= limits["most"]:
        raise InputError(f"{name} must be at most {limits['most']}, got {value}")


FINE_TUNING: dict[str, Any] = {"epochs": 5, "batch_size": 32}
# Where only one of C and σ is given the other is this, and `tune` starts from both.
FIXED_NDSGD: dict[str, Any] = {"max_grad_norm": 1.0, "sigma": 0.01}

_REPORT = {"lr": 1e-3, "max_grad_norm": 100.0, "sigma": 0.01}
_NDSGD = _REPORT | {"method": "ndsgd", "noise_kind": "permutation"}
_D2L = {"method": "d2l", "optimizer": "sgd"}
_D2L_DIGITS = _D2L | {"epochs": 50, "lr_drops": (20, 40)}
_D2L_CIFAR = _D2L | {"augment": True}

PRESETS: dict[str, dict[str, Any]] = {
    "ndsgd-mnist": _NDSGD | {"model": "cnn9"},
    "ndsgd-cifar10": _NDSGD | {"model": "cnn9"},
    "ndsgd-news": _NDSGD | {"model": "mlp-news"},
    "d2l-mnist": _D2L_DIGITS | {"model": "cnn"},
    "d2l-svhn": _D2L_DIGITS | {"model": "cnn-svhn"},
    "d2l-cifar10": _D2L_CIFAR | {"model": "cnn-cifar", "epochs": 120, "lr_drops": (40, 80)},
    "d2l-cifar100": _D2L_CIFAR | {"model": "resnet44", "epochs": 200, "lr_drops": (80, 120)},
}
