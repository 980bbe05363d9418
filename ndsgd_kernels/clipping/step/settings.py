"""C and σ: numbers or schedules, for the whole model or layer by layer."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

Schedule = Callable[[int], float]  # of the number of steps taken
Setting = float | Schedule | Mapping[str, float | Schedule]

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

    def layer_of(self, parameter: str) -> str:
        """The longest key that names the parameter or a module around it."""
        layer = "" if len(self) == 1 and "" in self else parameter
        while layer not in self:
            if not layer:
                raise ValueError(f'{self.name} has no entry for {parameter}; "" covers the rest')
            layer = layer.rpartition(".")[0]
        return layer


def _by_layer(setting: Setting) -> Mapping[str, float | Schedule]:
    return setting if isinstance(setting, Mapping) else {"": setting}


@dataclass(frozen=True)
class Settings:
    max_grad_norm: Setting
    sigma: Setting | None
    noise_multiplier: Setting | None
    loss_reduction: str
    loss_scale: float | None
    expected_group_size: float | None

    def __post_init__(self) -> None:
        if (self.sigma is None) == (self.noise_multiplier is None):
            raise TypeError("give either sigma or noise_multiplier; sigma=0 adds no noise")
        if self.loss_reduction not in ("mean", "sum"):
            raise ValueError(f'loss_reduction must be "mean" or "sum", got {self.loss_reduction!r}')
        for name in ("loss_scale", "expected_group_size"):
            if (value := getattr(self, name)) is not None:
                checked(name, value, positive=True)

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """Stating the noise in one way withdraws the other."""
        restated = any(values.get(name) is not None for name in _NOISE)
        changes: dict[str, Any] = dict.fromkeys(_NOISE if restated else ())
        return replace(self, **changes | dict(values))

    def constants(self) -> dict[str, Any]:
        """The settings that hold no schedule, as plain numbers."""
        constants: dict[str, Any] = {}
        for name in ("max_grad_norm", *_NOISE, "loss_scale", "expected_group_size"):
            value = getattr(self, name)
            if value is not None and not any(map(callable, _by_layer(value).values())):
                layers = {layer: float(each) for layer, each in _by_layer(value).items()}  # type: ignore[arg-type]
                constants[name] = layers if isinstance(value, Mapping) else layers[""]
        return constants

    def bounds(self, step: int) -> LayerValues:
        return LayerValues("max_grad_norm", self.max_grad_norm, step)

    def deviations(self, step: int, samples: int, group_size: int) -> LayerValues:
        """The deviation of the noise on `.grad` that is due for this many of a Group's samples."""
        if self.sigma is not None:
            values, on_sum = LayerValues("sigma", self.sigma, step), math.sqrt(samples)
        else:
            assert self.noise_multiplier is not None
            values = LayerValues("noise_multiplier", self.noise_multiplier, step)
            on_sum = math.hypot(*self.bounds(step).values()) if any(values.values()) else 0
            if on_sum == math.inf:
                raise ValueError("noise_multiplier needs a finite max_grad_norm; give sigma")
        values.update({k: value * on_sum / self.divisor(group_size) for k, value in values.items()})
        return values

    def unit(self, batch: int) -> float:
        """What turns a sample's share of the batch's loss into the sample's own loss."""
        return (batch if self.loss_reduction == "mean" else 1) / (self.loss_scale or 1)

    def divisor(self, group_size: int) -> float:
        return 1 if self.loss_reduction == "sum" else self.expected_group_size or group_size
