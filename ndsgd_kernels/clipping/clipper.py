"""`attach`, and the clipper that it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ndsgd_kernels.clipping import distributed, intercept
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.forward import Batch, RecordedForward
from ndsgd_kernels.clipping.group import Group, has_values
from ndsgd_kernels.clipping.noise import Noise
from ndsgd_kernels.clipping.ownership.lineage import Lineage
from ndsgd_kernels.clipping.ownership.samples import find_batch, trace_samples
from ndsgd_kernels.clipping.passes import Passes
from ndsgd_kernels.clipping.plan import Plan
from ndsgd_kernels.clipping.roster import Excluded, Roster
from ndsgd_kernels.clipping.settings import Setting, Settings
from ndsgd_kernels.clipping.unfused import unfused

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
        exclude: names, parameters or modules that get their ordinary gradient and no noise.
        seed: of the noise; by default derived from `torch.initial_seed()`.
    """
    if batch_dim is not None and (not isinstance(batch_dim, int) or batch_dim < 0):
        raise ValueError(f"batch_dim must be an axis, counted from 0, got {batch_dim!r}")
    roster = Roster(model, optimizer, exclude)
    settings = Settings(
        max_grad_norm, sigma, noise_multiplier, loss_reduction, loss_scale, expected_group_size
    )
    return Clipper(roster, settings, Noise(seed), scaler, batch_dim)


def _setting(name: str) -> Any:
    def assign(clipper: "Clipper", value: Any) -> None:
        clipper._configure(clipper._settings.with_values({name: value}))

    return property(lambda clipper: getattr(clipper._settings, name), assign)


class Clipper:
    """Clips the gradients of one model. Its settings may be assigned between steps."""

    max_grad_norm = _setting("max_grad_norm")
    sigma = _setting("sigma")
    noise_multiplier = _setting("noise_multiplier")
    loss_scale = _setting("loss_scale")
    expected_group_size = _setting("expected_group_size")

    def __init__(
        self,
        roster: Roster,
        settings: Settings,
        noise: Noise,
        scaler: torch.amp.GradScaler | None,
        batch_dim: int | None,
    ) -> None:
        self.scaler = scaler
        self.norms = torch.empty(0)  # [B]: each sample's gradient norm in the last backward
        self._roster, self._noise, self._batch_dim = roster, noise, batch_dim
        self._group = Group()
        self._factors: list[Tensor] = []
        self._rules: dict[str, str] = {}
        self._declared: Batch | None = None
        self._stepped: set[int] = set()
        roster.check()
        self._configure(settings)
        for other in intercept.handlers():
            for name in other.claim(list(roster.clipped.values())).values():
                raise ClippingError(f"{name} already has a clipper; detach() that one first")
        self._forward = RecordedForward(distributed.unwrapped(roster.model), batch_dim, self)
        self._hooks = []
        for index, optimizer in enumerate(roster.optimizers):
            self._hooks.append(optimizer.register_step_pre_hook(partial(self._before_step, index)))
            self._hooks.append(optimizer.register_step_post_hook(partial(self._after_step, index)))
        intercept.install(self)

    @property
    def steps(self) -> int:
        """The optimizer steps taken, which is what schedules are given."""
        return self._noise.steps

    @property
    def clipped_share(self) -> float:
        """The share of the last backward's samples that were clipped, in any layer."""
        if not self._factors:
            return 0.0
        return (torch.stack(self._factors) < 1).any(0).double().mean().item()

    def report(self) -> dict[str, str]:
        """The rule that each parameter took in the last backward. "general" is the slow one."""
        return {name: self._rules.get(name, "no data gradient") for name in self._roster.clipped}

    def declare_batch(self, batch: Tensor | int) -> None:
        """State the samples of the next backward: the input that holds them, or their number."""
        if isinstance(batch, Tensor) and batch.ndim > (self._batch_dim or 0):
            self._declared = Batch.of(batch, self._batch_dim or 0)
        elif isinstance(batch, int) and batch >= 0:
            self._declared = Batch(batch, self._batch_dim or 0)
        else:
            raise ValueError(f"batch must be a tensor with a batch axis or a count, got {batch!r}")

    def detach(self) -> None:
        """Return the model and the optimizers to plain training."""
        self._forward.remove()
        for hook in self._hooks:
            hook.remove()
        intercept.uninstall(self)

    def state_dict(self) -> dict[str, Any]:
        """Plain data. Schedules are code, so they are given to `attach` again."""
        return {
            "version": STATE_VERSION,
            "seed": self._noise.seed,
            "steps": self.steps + bool(self._stepped),
            "settings": self._settings.constants(),
            "group": asdict(self._group),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            found = state.get("version")
            raise ValueError(f"state has version {found}; this release reads {STATE_VERSION}")
        self._configure(self._settings.with_values(state["settings"]))
        self._noise.restart(state["seed"], state["steps"])
        self._group = Group(**asdict(Group(**state["group"])))
        self._stepped.clear()

    def claim(self, leaves: list[Tensor]) -> dict[int, str]:
        self._roster.refresh()
        names = self._roster.names
        return {id(leaf): names[id(leaf)] for leaf in leaves if id(leaf) in names}

    def backward(self, request: intercept.Request) -> None:
        declared, self._declared = self._declared, None
        self._roster.check()
        self._finish_step()
        group = self._current_group()
        lineage = Lineage(request.graph, request.names, self._forward.call_of)
        if not lineage.has_data[request.graph[-1]]:
            self._pass_through(request, group.last_batch if group.divisor else 1)
            self._note_gradients(request, None, None)
            return
        if group.backwards and self.loss_scale is None:
            raise ClippingError(
                f"a second backward reached {next(iter(request.names.values()))} before a step. To "
                "accumulate a Group, give attach loss_scale (1/k for loss / k, else 1), so that "
                "max_grad_norm keeps its meaning; otherwise zero the gradients first"
            )
        batch = find_batch(lineage, declared)
        ranks = next((call.ranks for call in lineage.calls), None)
        if not batch.size:
            self._count(0, ranks, request)
            self.norms, self._factors = request.loss.new_empty(0), []
            self._pass_through(request, 0)
            self._note_gradients(request, ranks, None)
            return
        bounds = self._settings.bounds(self.steps)
        with unfused(), torch._C._DisableAutocast():
            plan = Plan(trace_samples(lineage, request.graph[-1], batch, declared is not None))
            self._check_precision(plan)
            layers = {key: bounds.layer_of(name) for key, name in request.names.items()}
            passes = Passes(request, plan, lambda leaf: layers[id(leaf.leaf)], two_pass=False)
            squares = passes.measure()
            factors = self._clip(squares, set(layers.values()), bounds, batch.size, request.loss)
            self._rules = plan.rules()
            self._count(batch.size, ranks, request)
            passes.deliver(factors, self._settings.unit(batch.size) / group.divisor)
        self._note_gradients(request, ranks, self.norms)

    def _configure(self, settings: Settings) -> None:
        for values in (settings.bounds(self.steps), settings.deviations(self.steps, 1, 1)):
            self._roster.check_names(values.name, values)
            for name in self._roster.clipped:
                values.layer_of(name)
        self._settings = settings

    def _current_group(self) -> Group:
        """The Group so far, or a new one if the gradients were zeroed."""
        grads = self._group.grads(self._roster.parameters)
        held = [
            self._roster.held_by(i, self._group.touched)
            for i in range(len(self._roster.optimizers))
        ]
        parts = [{name: grads[name] for name in names if name in grads} for names in held if names]
        zeroed = [self._group.were_zeroed(part) for part in parts]
        if all(zeroed):
            self._group = Group()
        elif any(zeroed):
            name = next(iter(parts[zeroed.index(False)]))
            raise ClippingError(
                f"{name} still holds an earlier gradient, but another "
                "optimizer's were zeroed. The optimizers of one clipper share a Group: zero them "
                "together, or attach each part of the model on its own"
            )
        return self._group

    def _check_precision(self, plan: Plan) -> None:
        if self.scaler is None and (name := plan.autocast_to_float16()):
            raise ClippingError(
                f"{name} is used under float16 autocast, where the loss is scaled by a factor that "
                "changes. Pass the GradScaler to attach as scaler"
            )

    def _clip(
        self,
        squares: dict[str, Tensor],
        layers: set[str],
        bounds: Mapping[str, float],
        batch: int,
        loss: Tensor,
    ) -> dict[str, Tensor]:
        """Publish the norms in true units, and return each layer's min(1, C / norm)."""
        unit: float | Tensor = self._settings.unit(batch)
        if self.scaler is not None:
            unit = unit / self.scaler.scale(torch.ones((), device=loss.device)).double()
        for layer in layers - squares.keys():
            squares[layer] = loss.new_zeros(batch, dtype=torch.float64)
        norms = {layer: each.sqrt() * unit for layer, each in sorted(squares.items())}
        # The last term turns an overflow into NaN, where a factor of 0 would hide it.
        factors = {
            layer: (bounds[layer] / norm).clamp_(max=1).add_(norm * 0)
            for layer, norm in norms.items()
        }
        first, *others = norms.values()
        total = torch.stack([first, *others]).norm(dim=0) if others else first
        self.norms = total.to(torch.promote_types(loss.dtype, torch.float32))
        self._factors = list(factors.values())
        return factors

    def _count(
        self, batch: int, ranks: distributed.Ranks | None, request: intercept.Request
    ) -> None:
        """Add the batch to the Group, and rescale what `.grad` already holds to match."""
        group = self._group
        group.local += batch
        group.last_batch = batch
        group.backwards += 1
        processes = ranks.size if ranks else 1
        if ranks and ranks.syncs:
            total, seed = ranks.agree(group.local, self._noise.seed, request.loss.device)
            group.shared, group.local = group.shared + total, 0
            if seed != self._noise.seed:
                self._noise.restart(seed, self.steps)
        divisor = self._settings.divisor(group.shared + group.local * processes) / processes
        group.divide_by(divisor, self._roster.parameters)

    def _pass_through(self, request: intercept.Request, batch: int) -> None:
        """A backward with nothing to clip, weighted as the loss of a batch of this size."""
        scale = self._settings.unit(batch)
        clipped = [
            v.leaf for v in request.graph if v.leaf is not None and id(v.leaf) in request.names
        ]
        if request.others:
            intercept.accumulate([request.loss], [request.grad], request.others, True)
        grad = request.grad * (scale / (self._group.divisor or 1))
        intercept.accumulate([request.loss], [grad], clipped, request.retain_graph)

    def _note_gradients(
        self, request: intercept.Request, ranks: distributed.Ranks | None, norms: Tensor | None
    ) -> None:
        # Another rank may have used a parameter that this one did not.
        names = self._roster.clipped if ranks else request.names.values()
        self._group.touched = list(dict.fromkeys([*self._group.touched, *names]))
        self._group.remember(self._roster.parameters, norms)

    def _before_step(
        self, index: int, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._add_noise(index)
            return None

        def noised_closure() -> Any:
            loss = closure()
            self._add_noise(index)
            return loss

        if len(args) > 1:
            return (args[0], noised_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": noised_closure}

    def _after_step(self, index: int, optimizer: Optimizer, *_: object) -> None:
        self._group.backwards = 0
        if getattr(optimizer, "found_inf", False):  # a fused optimizer skips inside its step
            return
        self._stepped.add(index)
        if len(self._stepped) == len(self._roster.optimizers):
            self._finish_step()

    def _finish_step(self) -> None:
        if self._stepped:
            self._stepped.clear()
            self._noise.advance()

    @torch.no_grad()
    def _add_noise(self, index: int) -> None:
        roster, group = self._roster, self._group
        optimizer = roster.optimizers[index]
        grads = group.grads(roster.parameters)
        grads = {name: grads[name] for name in roster.held_by(index, grads)}
        if not grads or (group.were_edited(grads) and group.were_zeroed(grads)):
            self._refuse_foreign_gradients(index)
            return
        if not group.divisor or group.noised.get(index) == group.size:
            return
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            self._unscale(optimizer, scale)
        samples = group.size - group.noised.get(index, 0)
        deviations = self._settings.deviations(self.steps, samples, group.size)
        stds = {name: deviations[deviations.layer_of(name)] for name in grads}
        self._noise.add(roster.parameters, stds)
        group.noised[index] = group.size
        group.remember(roster.parameters)

    def _refuse_foreign_gradients(self, index: int) -> None:
        clipped = self._roster.clipped
        for name in self._roster.held_by(index, clipped):
            if (grad := clipped[name].grad) is not None and has_values([grad]):
                raise ClippingError(
                    f"the gradient of {name} did not come from backward(), so it was not clipped. "
                    "Call backward() on the loss, or list the parameter in exclude"
                )

    def _unscale(self, optimizer: Optimizer, scale: Tensor) -> None:
        """A fused optimizer would unscale the noise along with the gradients."""
        if self.scaler is None:
            raise ClippingError("a GradScaler scaled this loss; pass it to attach as scaler")
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
        optimizer.grad_scale = None  # type: ignore[attr-defined]
