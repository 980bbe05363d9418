"""Adds the noise when any optimizer steps clipped parameters.

The hooks are global, because the optimizer that steps is often not the one attached: it may sit
inside a wrapper such as SAM or Lookahead, or have been built since.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.shards import local
from ndsgd_kernels.clipping.step.group import has_values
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
        _add_noise(state, optimizer)
        return loss

    if len(args) > 1:
        return (args[0], noised_closure, *args[2:]), kwargs
    return args, kwargs | {"closure": noised_closure}


def after_step(state: State, optimizer: Optimizer) -> None:
    tally = state.group.tally
    if not state.registry.stepped_by(optimizer):
        return
    # A fused optimizer skips inside its step.
    state.is_stepping |= bool(tally.backwards) and not getattr(optimizer, "found_inf", False)
    tally.backwards = 0
    state.group.remember()
    if all(name in tally.noised for name in tally.touched):
        state.finish_step()


@torch._disable_dynamo
@torch.no_grad()
def _add_noise(state: State, optimizer: Optimizer) -> None:
    tally, held = state.group.tally, state.registry.stepped_by(optimizer)
    names = [name for name in tally.touched if name in held]
    is_repeated = not tally.backwards and all(name in tally.noised for name in names)
    if not state.group.is_in(names, allow_edits=not is_repeated):
        _refuse_foreign_gradients(state, held)
        return
    behind = (name for name in names if tally.noised.get(name) != tally.size)
    due = {name: tally.size - tally.noised.get(name, 0) for name in behind}
    if not (due and tally.divisor):
        return
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        _unscale(optimizer, scale)
    deviations = {
        samples: state.settings.deviations(state.noise.steps, samples, tally.size)
        for samples in set(due.values())
    }
    stds = {name: deviations[n][deviations[n].layer_of(name)] for name, n in due.items()}
    if isinstance(optimizer, torch.optim.SparseAdam) and any(stds.values()):
        raise ClippingError(f"noise makes the gradient of {names[0]} dense; use Adam for it")
    state.noise.add(state.registry.parameters, stds)
    tally.noised |= dict.fromkeys(due, tally.size)


def _refuse_foreign_gradients(state: State, names: dict[str, None]) -> None:
    for name in names:
        if has_values(state.registry.grads([name])):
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
