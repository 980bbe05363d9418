"""`attach`, and the clipper that it returns."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ndsgd_kernels.clipping import intercept
from ndsgd_kernels.clipping.backward import ClippedBackward
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.step.group import Group
from ndsgd_kernels.clipping.step.noise import Noise, default_seed
from ndsgd_kernels.clipping.step.registry import Excluded, ParameterRegistry
from ndsgd_kernels.clipping.step.settings import Reweight, Setting, Settings
from ndsgd_kernels.clipping.step.state import State
from ndsgd_kernels.clipping.step.stepping import chosen_sigma
from ndsgd_kernels.clipping.step.tuner import Tuner

STATE_VERSION = 2  # version 1 lacks the tuner

_seeds_used: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


def attach(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    max_grad_norm: Setting | None = None,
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
    reweight: Reweight | None = None,
    norm_layers: str | Iterable[str] = (),
) -> "Clipper":
    """Make `backward()` clip each sample's gradient, and `optimizer.step()` add Gaussian noise.

    The clipper chooses whichever of C and σ is not given: C follows the norms, the noise comes in
    when the model starts to memorise, and class and sample weights keep their effect. With both
    given, each step is the mean of gᵢ / max(1, ‖gᵢ‖ / C) + N(0, σ²) over the samples.

    Args:
        optimizer: one or several. With none and no settings, the norms are only measured.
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
        seed: of the noise; by default derived from the state of torch's generator.
        reweight: in place of max_grad_norm, a function from a batch's norms [B] to the weights [B]
            of its gradients. There is then no noise unless sigma is given.
        norm_layers: names of modules or parameters to report in `Clipper.layer_norms`.
    """
    if batch_dim is not None and (not isinstance(batch_dim, int) or batch_dim < 0):
        raise ValueError(f"batch_dim must be an axis, counted from 0, got {batch_dim!r}")
    registry = ParameterRegistry(model, optimizer, exclude)
    settings = Settings(
        *(max_grad_norm, sigma, noise_multiplier, loss_reduction, loss_scale, expected_group_size),
        reweight,
        norm_layers=(norm_layers,) if isinstance(norm_layers, str) else tuple(norm_layers),
        has_optimizer=optimizer is not None,
    )
    registry.check_names("norm_layers", settings.norm_layers)
    used = _seeds_used.setdefault(registry.model, set())
    if seed is None:
        # A clipper that has trained belongs to an earlier run, which this one may be repeating.
        beside = (each.state.noise for each in intercept.handlers() if not each.state.steps)
        seed = default_seed(used | {noise.seed for noise in beside})
    state = State(registry, Group(registry), settings, Noise(seed), scaler)
    clipper = Clipper(state, [methods] if isinstance(methods, str) else methods, batch_dim)
    used.add(state.noise.seed)
    return clipper


def _setting(name: str, read: Any = None) -> Any:
    def assign(clipper: "Clipper", value: Any) -> None:
        clipper._configure(clipper._state.settings.with_values({name: value}))

    def given(clipper: "Clipper") -> Any:
        """The argument of `attach` that has this name. It may be assigned between backwards."""
        return getattr(clipper._state.settings, name)

    return property(read or given, assign)


class Clipper:
    """Clips the gradients of one model. Its settings may be assigned between steps."""

    def _bound(self) -> Setting | None:
        """C as given, or as chosen for the next step. Assign None to have it chosen."""
        state = self._state
        chosen = state.settings.chooses_bound
        return state.tuner.values.bound.item() if chosen else state.settings.max_grad_norm

    def _sigma(self) -> Setting | None:
        """σ as given, or as chosen in the last step. Assign None to have it chosen."""
        state = self._state
        return chosen_sigma(state).item() if state.settings.chooses_noise else state.settings.sigma

    max_grad_norm = _setting("max_grad_norm", _bound)
    sigma = _setting("sigma", _sigma)
    noise_multiplier = _setting("noise_multiplier")
    loss_scale = _setting("loss_scale")
    expected_group_size = _setting("expected_group_size")

    def __init__(self, state: State, methods: Sequence[str], batch_dim: int | None) -> None:
        self._state = state
        self._has_declared = False  # an adapter resets this, and then declares only if it stays so
        state.registry.check()
        self._configure(state.settings)
        for other in intercept.handlers():
            for name in other.claim(list(state.registry.clipped.values())).values():
                raise ClippingError(f"{name} already has a clipper; detach() that one first")
        self._backward = ClippedBackward(state, methods, batch_dim)
        intercept.install(self._backward)

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """The `GradScaler` that scales the loss, if any. It may be assigned between backwards."""
        return self._state.scaler

    @scaler.setter
    def scaler(self, scaler: torch.amp.GradScaler | None) -> None:
        self._state.scaler = scaler

    @property
    def norms(self) -> Tensor:
        """[B]: each sample's gradient norm in the last backward, before clipping."""
        return self._backward.last.norms

    @property
    def layer_norms(self) -> dict[str, Tensor]:
        """[B] for each name in `norm_layers` or key of `max_grad_norm`, and "" for the rest."""
        last = self._backward.last
        return {layer: norms.to(last.norms.dtype) for layer, norms in last.layer_norms.items()}

    def group_norms(self, all_ranks: bool = False) -> Tensor:
        """[G]: the norms of every backward in the Group, in order.

        They are this process's, unless every rank calls this with `all_ranks`.
        """
        group = self._state.group
        norms = torch.cat(group.norms or [self.norms[:0]])
        return group.ranks.concatenate(norms) if all_ranks and group.ranks else norms

    @property
    def weights(self) -> Tensor:
        """[B]: the factor on each sample's gradient in the last backward, or its least."""
        last = self._backward.last
        weights = list(last.weights.values())
        return torch.stack(weights).amin(0).to(last.norms.dtype) if weights else last.norms

    @property
    def clipped_share(self) -> float:
        """The share of the last backward's samples that were clipped, in any layer."""
        shrinkage = self._backward.last.shrinkage
        if not shrinkage:
            return 0.0
        return (torch.stack(shrinkage) < 1).any(0).sum().item() / len(self.norms)

    @property
    def turning_point(self) -> int | None:
        """The step at which the model started to memorise. None until then."""
        return int(self._state.tuner.values.turn) or None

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
        self._has_declared = True

    def detach(self) -> None:
        """Return the model and the optimizers to plain training."""
        self._backward.recorder.remove()
        intercept.uninstall(self._backward)

    def state_dict(self) -> dict[str, Any]:
        """Plain data and tensors. Functions are code, so they are given to `attach` again."""
        self._state.noise.catch_up()
        return {
            "version": STATE_VERSION,
            "seed": self._state.noise.seed,
            "steps": self.steps,
            "settings": self._state.settings.constants(),
            "group": self._state.group.state_dict(),
            "tuner": self._state.tuner.state_dict() if self._state.settings.is_tuned else None,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Resume from a `state_dict` of this release or an earlier one."""
        if (version := saved.get("version")) not in range(1, STATE_VERSION + 1):
            raise ValueError(
                f"the state has version {version}; this release reads 1 to {STATE_VERSION}"
            )
        state = self._state
        self._configure(state.settings.with_values(saved["settings"]))
        state.noise.restart(saved["seed"], saved["steps"])
        state.group, state.tuner, state.is_stepping = Group(state.registry), Tuner(), False
        state.group.load_state_dict(saved["group"])
        if saved.get("tuner"):
            state.tuner.load_state_dict(saved["tuner"])

    def _configure(self, settings: Settings) -> None:
        registry = self._state.registry
        for values in (settings.bounds(self.steps), settings.noise_levels(self.steps)):
            registry.check_names(values.name, values)
            values.by_parameter(registry.clipped)
        self._state.settings = settings

    def _divide_losses_by(self, batches: int) -> None:
        """For an adapter: its framework accumulates this many backwards, each of loss / batches."""
        self._state.settings = self._state.settings.with_values({"framework_batches": batches})
