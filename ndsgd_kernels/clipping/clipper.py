"""`attach`, and the clipper that it returns."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ndsgd_kernels.clipping import intercept
from ndsgd_kernels.clipping.backward import ClippedBackward
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.step.group import Group, Tally
from ndsgd_kernels.clipping.step.noise import Noise
from ndsgd_kernels.clipping.step.registry import Excluded, ParameterRegistry
from ndsgd_kernels.clipping.step.settings import Setting, Settings
from ndsgd_kernels.clipping.step.state import State

STATE_VERSION = 1


def attach(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    max_grad_norm: Setting,
    sigma: Setting | None = None,
    *,
    noise_multiplier: Setting | None = None,
    loss_reduction: Literal["mean", "sum"] = "mean",
    loss_scale: float | None = None,
    scaler: torch.amp.GradScaler | None = None,
    expected_group_size: float | None = None,
    batch_dim: int | None = None,
    methods: str | Sequence[str] = "forward",
    exclude: Iterable[Excluded] = (),
    seed: int | None = None,
) -> "Clipper":
    """Make `backward()` clip each sample's gradient, and `optimizer.step()` add Gaussian noise.

    Args:
        max_grad_norm: C. A number, a function of the step count, or a dict of them by the name of
            a module or parameter.
        sigma: the deviation of the noise on each sample's gradient, in the same forms.
        noise_multiplier: in place of sigma, the deviation on the Group's sum in units of C.
        loss_reduction: whether the loss is the mean or the sum of the samples' losses.
        loss_scale: the factor on each loss when a Group is several backwards: 1/k for `loss / k`.
        scaler: the GradScaler that scales the loss.
        expected_group_size: what to divide by under Poisson sampling, in place of the count.
        batch_dim: the samples' axis in the model's first input; 0 if not given.
        methods: the model's methods whose calls count as a forward pass.
        exclude: names, parameters or modules that get their ordinary gradient and no noise.
        seed: of the noise; by default derived from `torch.initial_seed()`.
    """
    if batch_dim is not None and (not isinstance(batch_dim, int) or batch_dim < 0):
        raise ValueError(f"batch_dim must be an axis, counted from 0, got {batch_dim!r}")
    registry = ParameterRegistry(model, optimizer, exclude)
    settings = Settings(
        max_grad_norm, sigma, noise_multiplier, loss_reduction, loss_scale, expected_group_size
    )
    state = State(registry, Group(registry), settings, Noise(seed), scaler)
    return Clipper(state, [methods] if isinstance(methods, str) else methods, batch_dim)


def _setting(name: str) -> Any:
    def assign(clipper: "Clipper", value: Any) -> None:
        clipper._configure(clipper._state.settings.with_values({name: value}))

    return property(lambda clipper: getattr(clipper._state.settings, name), assign)


class Clipper:
    """Clips the gradients of one model. Its settings may be assigned between steps."""

    max_grad_norm = _setting("max_grad_norm")
    sigma = _setting("sigma")
    noise_multiplier = _setting("noise_multiplier")
    loss_scale = _setting("loss_scale")
    expected_group_size = _setting("expected_group_size")

    def __init__(self, state: State, methods: Sequence[str], batch_dim: int | None) -> None:
        self._state = state
        state.registry.check()
        self._configure(state.settings)
        for other in intercept.handlers():
            for name in other.claim(list(state.registry.clipped.values())).values():
                raise ClippingError(f"{name} already has a clipper; detach() that one first")
        self._backward = ClippedBackward(state, methods, batch_dim)
        intercept.install(self._backward)

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return self._state.scaler

    @scaler.setter
    def scaler(self, scaler: torch.amp.GradScaler | None) -> None:
        self._state.scaler = scaler

    @property
    def norms(self) -> Tensor:
        """[B]: each sample's gradient norm in the last backward, before clipping."""
        return self._backward.norms

    @property
    def clipped_share(self) -> float:
        """The share of the last backward's samples that were clipped, in any layer."""
        factors = list(self._backward.factors.values())
        return (torch.stack(factors) < 1).any(0).double().mean().item() if factors else 0.0

    @property
    def steps(self) -> int:
        """The optimizer steps taken, which is what schedules are given."""
        return self._state.steps

    def report(self) -> dict[str, str]:
        """The rule that each parameter took in the last backward. "general" is the slow one."""
        rules = self._backward.rules
        return {name: rules.get(name, "no data gradient") for name in self._state.registry.clipped}

    def declare_batch(self, batch: Tensor | int, owners: Tensor | None = None) -> None:
        """State the samples of the next backward: the input that holds them, or their number.

        `owners` says which sample each row, or token, of `batch` belongs to: integers from 0 to
        B−1 over its leading axes, `[rows]` or `[rows, tokens]`, with −1 for padding. Declarations
        add up until the next backward, one for each input that needs it.
        """
        self._backward.recorder.declare(batch, owners)

    def detach(self) -> None:
        """Return the model and the optimizers to plain training."""
        self._backward.recorder.remove()
        intercept.uninstall(self._backward)

    def state_dict(self) -> dict[str, Any]:
        """Plain data. Schedules are code, so they are given to `attach` again."""
        self._state.noise.catch_up()
        return {
            "version": STATE_VERSION,
            "seed": self._state.noise.seed,
            "steps": self.steps,
            "settings": self._state.settings.constants(),
            "group": asdict(self._state.group.tally),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if (version := saved.get("version")) != STATE_VERSION:
            raise ValueError(f"the state has version {version}; this release reads {STATE_VERSION}")
        self._configure(self._state.settings.with_values(saved["settings"]))
        self._state.noise.restart(saved["seed"], saved["steps"])
        self._state.group.restart(Tally(**deepcopy(saved["group"])))
        self._state.is_stepping = False

    def _configure(self, settings: Settings) -> None:
        registry = self._state.registry
        for values in (settings.bounds(self.steps), settings.deviations(self.steps, 1, 1)):
            registry.check_names(values.name, values)
            for name in registry.clipped:
                values.layer_of(name)
        self._state.settings = settings
