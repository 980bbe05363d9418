"""C and σ: numbers or schedules, for the whole model or layer by layer."""

import math
import numbers
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ndsgd_kernels.clipping.step.scalars import Scalar

Schedule = Callable[[int], float]  # of the number of steps taken
Setting = float | Schedule | Mapping[str, float | Schedule]
Reweight = Callable[[Tensor], Tensor]  # from the samples' norms [B] to their weights [B]

_NOISE = ("sigma", "noise_multiplier")


def annealed_sigma(alpha: float, gamma: float = 0.55) -> Schedule:
    """The schedule σ² = alpha / (1 + step)^gamma."""
    checked("alpha", alpha)
    checked("gamma", gamma)
    return lambda step: math.sqrt(alpha / (1 + step) ** gamma)


def checked(name: str, value: object, positive: bool = False, finite: bool = True) -> float:
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or hasattr(value, "item")):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = float(value)  # type: ignore[arg-type]
    if not (number > 0 if positive else number >= 0) or (finite and number == math.inf):
        wanted = ("finite and " if finite else "") + ("above 0" if positive else "at least 0")
        raise ValueError(f"{name} must be {wanted}, got {number}")
    return number


class LayerValues(dict[str, float]):
    """A setting at one step, by layer. A flat setting has the one layer ""."""

    def __init__(self, name: str, setting: Setting, step: int) -> None:
        self.name = name
        is_bound = name == "max_grad_norm"
        for layer, value in _by_layer(setting).items():
            label = f"{name}[{layer!r}]" if layer else name
            number = value(step) if callable(value) else value
            self[layer] = checked(label, number, positive=is_bound, finite=not is_bound)

    def layer_of(self, name: str) -> str:
        if (layer := longest_prefix(name, self)) is None:
            raise ValueError(f'{self.name} has no entry for {name}; "" covers the rest')
        return layer

    def by_parameter(self, names: Iterable[str]) -> dict[str, float]:
        if list(self) == [""]:
            return dict.fromkeys(names, self[""])
        return {name: self[self.layer_of(name)] for name in names}


def longest_prefix(name: str, layers: Container[str]) -> str | None:
    """The longest of `layers` that names this parameter, or a module around it."""
    while name not in layers:
        if not name:
            return None
        name = name.rpartition(".")[0]
    return name


def _by_layer(setting: Setting) -> Mapping[str, float | Schedule]:
    return setting if isinstance(setting, Mapping) else {"": setting}


@dataclass(frozen=True)
class Settings:
    max_grad_norm: Setting | None
    sigma: Setting | None
    noise_multiplier: Setting | None
    loss_reduction: str
    loss_scale: float | None
    expected_group_size: float | None
    reweight: Reweight | None
    norm_layers: tuple[str, ...]
    has_optimizer: bool
    framework_batches: int = 1  # what a framework divides each loss by, besides loss_scale

    def __post_init__(self) -> None:
        if self.sigma is not None and self.noise_multiplier is not None:
            raise TypeError("give either sigma or noise_multiplier, not both")
        if self.reweight is not None and not callable(self.reweight):
            raise TypeError(f"reweight must be a function, got {type(self.reweight).__name__}")
        if self.reweight is not None and self.max_grad_norm is not None:
            raise TypeError("reweight takes the place of max_grad_norm, so give only one of them")
        if self.loss_reduction not in ("mean", "sum"):
            raise ValueError(f'loss_reduction must be "mean" or "sum", got {self.loss_reduction!r}')
        for name in ("loss_scale", "expected_group_size"):
            if (value := getattr(self, name)) is not None:
                checked(name, value, positive=True)

    @property
    def chooses_bound(self) -> bool:
        return self.has_optimizer and self.reweight is None and self.max_grad_norm is None

    @property
    def chooses_noise(self) -> bool:
        return self.has_optimizer and self.reweight is None and not self._states_noise

    @property
    def is_tuned(self) -> bool:
        return self.chooses_bound or self.chooses_noise

    @property
    def only_measures(self) -> bool:
        weighs = self.max_grad_norm is not None or self.reweight is not None
        return not (self.has_optimizer or weighs or self._states_noise)

    @property
    def _states_noise(self) -> bool:
        return self.sigma is not None or self.noise_multiplier is not None

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """Stating the noise in one way withdraws the other."""
        restated = any(values.get(name) is not None for name in _NOISE)
        changes: dict[str, Any] = dict.fromkeys(_NOISE if restated else ())
        return replace(self, **changes | dict(values))

    def constants(self) -> dict[str, Any]:
        """The settings that hold no schedule, as plain numbers, and None for the chosen ones."""
        constants: dict[str, Any] = dict.fromkeys(_NOISE if self.chooses_noise else ())
        if self.chooses_bound:
            constants["max_grad_norm"] = None
        for name in ("max_grad_norm", *_NOISE, "loss_scale", "expected_group_size"):
            value = getattr(self, name)
            if value is not None and not any(map(callable, _by_layer(value).values())):
                layers = {layer: float(each) for layer, each in _by_layer(value).items()}  # type: ignore[arg-type]
                constants[name] = layers if isinstance(value, Mapping) else layers[""]
        return constants

    def bounds(self, step: int) -> LayerValues:
        given = math.inf if self.max_grad_norm is None else self.max_grad_norm
        return LayerValues("max_grad_norm", given, step)

    def total_bound(self, step: int) -> float:
        return math.hypot(*self.bounds(step).values())

    def noise_levels(self, step: int) -> LayerValues:
        """σ or the noise multiplier as given. A chosen σ is a factor on the 1 that stands here."""
        if self.noise_multiplier is None:
            given = float(self.chooses_noise) if self.sigma is None else self.sigma
            return LayerValues("sigma", given, step)
        levels = LayerValues("noise_multiplier", self.noise_multiplier, step)
        if any(levels.values()) and not self.chooses_bound and self.total_bound(step) == math.inf:
            raise ValueError("noise_multiplier needs a finite max_grad_norm; give sigma")
        return levels

    def unit(self, batch: Scalar) -> Scalar:
        """What turns a sample's share of the batch's loss into the sample's own loss."""
        scale = (self.loss_scale or 1) / self.framework_batches
        return (batch if self.loss_reduction == "mean" else 1) / scale

    def divisor(self, group_size: Scalar) -> Scalar:
        return 1 if self.loss_reduction == "sum" else self.expected_group_size or group_size
