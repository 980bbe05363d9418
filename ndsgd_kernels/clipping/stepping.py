"""Adds the noise when an optimizer steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ndsgd_kernels.clipping.errors import ClippingError
from ndsgd_kernels.clipping.group import has_values
from ndsgd_kernels.clipping.shards import local
from ndsgd_kernels.clipping.state import State

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepHooks:
    def __init__(self, state: State, index: int) -> None:
        self._state, self._index = state, index
        self._optimizer = state.roster.optimizers[index]
        self._handles = [
            self._optimizer.register_step_pre_hook(self._before),
            self._optimizer.register_step_post_hook(self._after),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before(self, _: Optimizer, args: Any, kwargs: dict[str, Any]) -> Arguments | None:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._add_noise()
            return None

        def noised_closure() -> Any:
            loss = closure()
            self._add_noise()
            return loss

        if len(args) > 1:
            return (args[0], noised_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": noised_closure}

    @torch._disable_dynamo
    def _after(self, *_: object) -> None:
        state = self._state
        state.group.tally.backwards = 0
        if getattr(self._optimizer, "found_inf", False):  # a fused optimizer skips inside its step
            return
        state.stepped.add(self._index)
        if len(state.stepped) == len(state.roster.optimizers):
            state.finish_step()

    @torch._disable_dynamo
    @torch.no_grad()
    def _add_noise(self) -> None:
        state, tally = self._state, self._state.group.tally
        names = state.roster.held_by(self._index, tally.touched)
        if not state.group.is_in(names):
            self._refuse_foreign_gradients()
            return
        if not tally.divisor or tally.noised.get(self._index) == tally.size:
            return
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            self._unscale(scale)
        samples = tally.size - tally.noised.get(self._index, 0)
        deviations = state.settings.deviations(state.noise.steps, samples, tally.size)
        stds = {name: deviations[deviations.layer_of(name)] for name in names}
        state.noise.add(state.roster.parameters, stds)
        tally.noised[self._index] = tally.size
        state.group.remember()

    def _refuse_foreign_gradients(self) -> None:
        roster = self._state.roster
        for name in roster.held_by(self._index, roster.clipped):
            if has_values(roster.grads([name])):
                raise ClippingError(
                    f"the gradient of {name} did not come from backward(), so it was not clipped. "
                    "Call backward() on the loss, or list the parameter in exclude"
                )

    def _unscale(self, scale: Tensor) -> None:
        """A fused optimizer would unscale the noise along with the gradients."""
        if self._state.scaler is None:
            raise ClippingError("a GradScaler scaled this loss; pass it to attach as scaler")
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    local(parameter.grad).div_(scale.to(parameter.device))
        self._optimizer.grad_scale = None  # type: ignore[attr-defined]
