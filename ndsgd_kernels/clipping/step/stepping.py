"""Adds the noise when any optimizer steps clipped parameters.

The hooks are global, because the optimizer that steps is often not the one attached: it may sit
inside a wrapper such as SAM or Lookahead, or have been built since.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ndsgd_kernels.clipping._torch.shards import local
from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.step.group import Group
from ndsgd_kernels.clipping.step.registry import parameters_in
from ndsgd_kernels.clipping.step.scalars import Scalar, any_nonzero, is_known, or_one, settled
from ndsgd_kernels.clipping.step.settings import LayerValues
from ndsgd_kernels.clipping.step.state import State

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def before_step(state: State, optimizer: Optimizer, arguments: Arguments) -> Arguments:
    args, kwargs = arguments
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _add_noise(state, optimizer)
        return arguments

    def noised_closure() -> Any:
        loss = closure()
        torch.compiler.disable(_add_noise)(state, optimizer)
        return loss

    if len(args) > 1:
        return (args[0], noised_closure, *args[2:]), kwargs
    return args, kwargs | {"closure": noised_closure}


def after_step(state: State, optimizer: Optimizer) -> None:
    group = state.group
    if not state.registry.stepped_by(optimizer):
        return
    # A fused optimizer skips inside its step.
    state.is_stepping |= bool(group.backwards) and not getattr(optimizer, "found_inf", False)
    group.backwards = 0
    group.remember()
    if group.touched.keys() <= group.noised.keys():
        state.finish_step()


def refuse_master_copies(group: Group) -> None:
    """For a Group that has ended. If it moved the weights but took no step, it got no noise."""
    if group.watched and group.backwards and not torch.equal(*group.watched):
        raise ClippingError(
            "an optimizer stepped master copies of the weights, which get no noise. Keep the model "
            "in float32 under torch.autocast, and let the optimizer hold its own parameters"
        )


@torch.no_grad()
def _add_noise(state: State, optimizer: Optimizer) -> None:
    group, held = state.group, state.registry.stepped_by(optimizer)
    if state.settings.only_measures:
        return
    if not held:
        _watch_for_master_copies(state, optimizer)
        return
    if state.is_in_backward:
        raise ClippingError(
            f"an optimizer stepped {next(iter(held))} from inside backward(), as from a gradient "
            "hook, before the Group's gradient was complete. Call step() after backward()"
        )
    names = list(filter(held.__contains__, group.touched))
    grads = state.registry.grads(names)
    is_repeated = not group.backwards and all(name in group.noised for name in names)
    is_there = group.is_unedited(grads) or (not is_repeated and group.is_in(grads))
    if is_there is False:
        _refuse_foreign_gradients(state, held)
        return
    if (statistics := group.statistics) is not None:
        device, group.statistics = state.tuner.values.bound.device, None
        state.tuner.update(statistics, state.noise.state_on(device)[1], group.ranks)
    due = _due(group, names)
    if not due or is_known(group.divisor, 0):
        return
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        _unscale(optimizer, scale)
    for samples, each in due:
        levels, strength = _deviations(state, samples)
        if any(levels.values()) and not is_known(strength, 0):
            stds = levels.by_parameter(each)
            if isinstance(optimizer, torch.optim.SparseAdam) and any(stds.values()):
                raise ClippingError(f"noise makes the gradient of {each[0]} dense; use Adam for it")
            state.noise.add(state.registry.parameters, stds, strength * is_there)
        group.noised |= dict.fromkeys(each, group.size)


def _due(group: Group, names: list[str]) -> list[tuple[Scalar, list[str]]]:
    """The parameters that lack noise, by the number of samples that they lack it for."""
    if not group.noised:
        return [(group.size, names)]
    by_noised: dict[Scalar, list[str]] = defaultdict(list)
    for name in names:
        if not is_known(group.noised.get(name), group.size):
            by_noised[group.noised.get(name, 0)].append(name)
    return [(group.size - noised, each) for noised, each in by_noised.items()]


def _deviations(state: State, samples: Scalar) -> tuple[LayerValues, Scalar]:
    """The deviation of the noise on `.grad` by layer, and a further factor on all of them."""
    settings, step, tuner = state.settings, state.noise.steps, state.tuner
    levels = settings.noise_levels(step)
    if settings.noise_multiplier is None:
        on_sum = samples**0.5
        if settings.chooses_noise:
            on_sum = on_sum * (0 if tuner.is_before_turn() else settled(chosen_sigma(state)))
    elif settings.chooses_bound:
        on_sum = settled((tuner.values.bound * tuner.values.gain).nan_to_num(posinf=0))
    else:
        on_sum = settings.total_bound(step) if any(levels.values()) else 0
    divisor = settings.divisor(state.group.size)
    if isinstance(on_sum, Tensor) or isinstance(divisor, Tensor):
        # A Group without a sample, or an expected size, has no mean to add noise to.
        return levels, on_sum * (divisor > 0) / or_one(divisor)
    levels.update({layer: level * on_sum / divisor for layer, level in levels.items()})
    return levels, 1.0


def chosen_sigma(state: State) -> Tensor:
    settings = state.settings
    given = None if settings.chooses_bound else settings.total_bound(state.noise.steps)
    return state.tuner.sigma(state.registry.count(), given)


def _watch_for_master_copies(state: State, optimizer: Optimizer) -> None:
    """An optimizer of the model's size steps other tensors: those of a twin, or master copies."""
    group, registry = state.group, state.registry
    if not group.backwards or group.watched or state.settings.sigma == 0:
        return
    sizes = registry.count(), sum(map(Tensor.numel, registry.parameters.values()))
    names = [name for name in group.touched if name in registry.parameters]
    if names and sum(map(Tensor.numel, parameters_in(optimizer))) in sizes:
        trained = [local(registry.parameters[name]).detach() for name in names]
        # In half precision, a norm layer's weights may be too large for one step to change them.
        smallest = min(trained, key=lambda weight: (weight.ndim < 2, weight.numel()))
        group.watched = smallest, smallest.clone()


def _refuse_foreign_gradients(state: State, names: dict[str, None]) -> None:
    if not any_nonzero(state.registry.grads(names)):
        return
    name = next(name for name in names if any_nonzero(state.registry.grads([name])))
    raise ClippingError(
        f"the gradient of {name} did not come from backward(), so it was not clipped. "
        "Call backward() on the loss, or list the parameter in exclude"
    )


def _unscale(optimizer: Optimizer, scale: Tensor) -> None:
    """A fused optimizer would unscale the noise along with the gradients."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                local(parameter.grad).div_(scale.to(parameter.device))
    optimizer.grad_scale = None  # type: ignore[attr-defined]
