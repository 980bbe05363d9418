"""The papers' networks. Each is a Sequential from raw inputs to logits; [-2] gives the features."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import VECTOR_MODELS

# C is a 3×3 convolution and S one of stride 2, each with BatchNorm and ReLU; R is a stage of seven
# residual blocks; P halves the image and A averages it; F is a dense layer with ReLU and B one with
# BatchNorm too; D is dropout at 0.5.
PLANS = {
    "linear": "",
    "mlp": "F256 F128",
    "mlp-news": "F300 D F128",
    "cnn-small": "S16 S32 S64 F128",
    "cnn": "C32 P C64 P B128",
    "cnn-svhn": "C64 P C64 P B512 B128",
    "cnn-cifar": "C64 C64 P C128 C128 P C196 C196 P B256",
    "cnn9": "C128 C128 C128 P D C256 C256 C256 P D C512 C256 C128 A",
    "resnet44": "C16 R16 R32 R64 A",
}


def build_model(name: str, shape: Sequence[int], classes: int) -> nn.Sequential:
    """The network `name` for samples of `shape`: [features], or [channels, height, width]."""
    if len(shape) == 1 and name not in VECTOR_MODELS:
        raise InputError(f"--model {name} needs images, and the data holds vectors: use mlp")
    layers: list[nn.Module] = [Standardize(shape)]
    probe = torch.zeros(1, *shape)
    for step in PLANS[name].split():
        added = _layers(step[0], int(step[1:] or 0), probe.shape[1:])
        with torch.no_grad():
            probe = nn.Sequential(*added).eval()(probe)
        layers += added
    flatten = [nn.Flatten()] if probe.ndim > 2 else []
    head = nn.Linear(probe.numel(), classes) if PLANS[name] else _blank_head(probe.numel(), classes)
    return nn.Sequential(*layers, *flatten, head).train()


def build_fine_tuned(encoder: nn.Module, width: int, classes: int) -> nn.Sequential:
    """`encoder`, whose features have `width`, under a classifier."""
    return nn.Sequential(encoder, _blank_head(width, classes)).train()


def _blank_head(width: int, classes: int) -> nn.Linear:
    """Random weights would outlast a short run, and their gradients would damage an encoder."""
    head = nn.Linear(width, classes)
    nn.init.zeros_(head.weight)
    return head


def _layers(kind: str, width: int, shape: torch.Size) -> list[nn.Module]:
    match kind:
        case "C" | "S":
            return [*_convolution(shape[0], width, 2 if kind == "S" else 1), nn.ReLU()]
        case "R":
            return [Residual(width if block else shape[0], width) for block in range(7)]
        case "P":
            return [nn.MaxPool2d(2, ceil_mode=True)]
        case "A":
            return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        case "D":
            return [nn.Dropout(0.5)]
    flatten = [nn.Flatten()] if len(shape) > 1 else []
    norm = [nn.BatchNorm1d(width)] if kind == "B" else []
    return [*flatten, nn.Linear(shape.numel(), width), *norm, nn.ReLU()]


def _convolution(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    """A basic block for CIFAR (He et al. 2016); where it widens it also halves the image."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.added = (1 if inputs == outputs else 2), outputs - inputs
        first = _convolution(inputs, outputs, self.stride)
        self.body = nn.Sequential(*first, nn.ReLU(), *_convolution(outputs, outputs, 1))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x[:, :, :: self.stride, :: self.stride]
        return F.relu(self.body(x) + F.pad(shortcut, (0, 0, 0, 0, 0, self.added)))


class Standardize(nn.Module):
    """Centres and scales each feature or channel, so that the saved model takes raw inputs."""

    mean: Tensor
    scale: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        size = (shape[0], *[1] * (len(shape) - 1))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def fit(self, x: Tensor, weighted: bool = False) -> None:
        """Give all features the same range, and unit variance on average.

        Unit variance for each would blow up a feature that is rarely set, such as a corner pixel.
        Features that are `weighted` against each other already keep their proportions.
        """
        axes = (0, *range(2, x.ndim))
        span = x.amax(axes).double() - x.amin(axes).double()
        variance, mean = torch.var_mean(x[:: 1 + x.numel() // 2**22].double(), axes, correction=0)
        inverse = torch.where(span > 0, 1.0 if weighted else 1 / span, 0).double()
        deviation = (variance * inverse**2).mean().sqrt()
        self.mean.copy_(mean.view_as(self.mean))
        self.scale.copy_((inverse / deviation if deviation > 0 else inverse).view_as(self.scale))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.scale
