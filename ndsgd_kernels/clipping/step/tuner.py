"""Chooses C, σ and the turn when `attach` is not given them.

Until the turn, C follows the norms and there is no noise. The turn is the step at which the model
starts to memorise. From then on C shrinks, the samples above it count less and less, and the noise
comes in. docs/tuner.md gives the method and its reasons; bench/accuracy measures it.

The state is one vector on the device, which is updated in place and without a branch on its
values, so a step reads nothing on the host and can be captured in a CUDA graph.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ndsgd_kernels.clipping.distributed import Ranks
from ndsgd_kernels.clipping.step import scalars
from ndsgd_kernels.clipping.step.witness import PERIOD, Witness
from ndsgd_kernels.common.precision import widest

# The *scale* of the norms is mean(‖g‖²) / mean(‖g‖): the typical norm of the samples that carry
# the gradient. The mean and the median fall to zero once most samples are fitted; this does not.
# In units of the scale:
BOUND = 0.4  # C
SPIKE = 4  # the most that a norm counts as, so that one outlier cannot move the scale far
BANDS = (1 / 2, 1 / 7, 1 / 24)  # the least norms of the misfit, the unsure and the fitted samples

DECAY = 1.5  # after the turn, C falls as (turn / step) ** DECAY,
FLOOR = 0.04  # but only to this share of itself: near 0.005, weight decay undid the model
NOISE = 2.0  # σ·√parameters, in units of C
NOISE_ALONE = 6.0  # the same under a C that was given, where only the noise stops the memorising

WARM_UP = 8  # each of the first steps is watched
PACE = 0.25  # of the running means behind C
WINDOW = 7  # the fewest LID estimates that are averaged


class Values(NamedTuple):
    """The state, and its values at the start."""

    bound: Any = math.inf  # C
    gain: Any = 1.0  # gives the clipped gradients the total length of the plain ones
    power: Any = 1.0  # a sample's weight is gain · min(1, C / ‖g‖) ** power
    turn: Any = 0.0  # its step, or 0 before it
    scale: Any = math.inf
    updates: Any = 0.0
    estimates: Any = 0.0  # of LID
    repeats: Any = 0.0  # how often an input has come again unchanged: the epochs, unless augmented
    lowest_lid: Any = 0.0
    loss_weight: Any = 0.0  # its mean
    # Running means over the samples of the last few steps:
    norm: Any = 0.0
    squared_norm: Any = 0.0
    plain_length: Any = 0.0
    clipped_length: Any = 0.0
    # Over the last eighth of the run. The shares are of the samples above each of the BANDS.
    misfit: Any = 0.0
    above_unsure: Any = 0.0
    above_fitted: Any = 0.0
    lid: Any = 0.0
    recent_scale: Any = 0.0
    # Over the last half:
    earlier_lid: Any = 0.0
    earlier_scale: Any = 0.0


_QUICK, _RECENT, _EARLIER = slice(10, 14), slice(14, 19), slice(19, 21)


def has_turned(now: Values) -> Tensor:
    """Whether the model has started to memorise.

    LID rises when it does, but also while a network from scratch is still finding features, and a
    turn that comes too early costs more than a late one. So a rise counts only with a second sign.
    The thresholds lie between the values seen on right and on wrong labels in the design runs.
    """
    rise = now.lid / now.lowest_lid - 1
    # On right labels the norms spread smoothly from the misfits downwards, and this is about 0.45.
    # Wrong labels split them into two groups, with few unsure samples between.
    unsure, fitted = now.above_unsure - now.misfit, now.above_fitted - now.above_unsure
    gap = fitted / (unsure + 1e-3) * now.misfit.sqrt()
    is_split = (rise > 0.05) & (gap > 0.58) & (now.repeats > 1.5)
    # A weak model shows no gap. It is stuck if many samples stay misfit, epoch after epoch.
    is_stuck = (rise > 0.08) & (rise * now.repeats > 1.5) & (now.misfit > 0.3)
    # Augmented inputs never repeat, and take longer to memorise: both signs must be strong.
    is_plain = (now.lid > 1.08 * now.earlier_lid) & (gap > 0.7)
    is_converging = now.recent_scale < 0.9 * now.earlier_scale  # as a regression's errors do
    return (is_split | is_stuck | is_plain) & ~is_converging


class Tuner:
    def __init__(self) -> None:
        self.witness = Witness()
        self._hold(torch.tensor(Values(), dtype=torch.float64, device="cpu"))

    def state_dict(self) -> dict[str, Any]:
        values = dict(zip(Values._fields, self._vector.tolist(), strict=True))
        return {"values": values, "witness": self.witness.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._hold(torch.tensor(Values(**saved["values"]), dtype=torch.float64, device="cpu"))
        self.witness.load_state_dict(saved["witness"])

    def move_to(self, device: torch.device) -> None:
        if self._vector.device != device:
            self._hold(self._vector.to(device, widest(device)))

    def watches(self, step: int) -> bool:
        """Whether this step's statistics may be needed. A captured step stands for every step."""
        return _is_due(step) or (self._vector.is_cuda and torch.cuda.is_current_stream_capturing())

    def is_before_turn(self) -> bool:
        """This and `is_past_turn` are both false on an accelerator, where the host cannot tell."""
        return scalars.is_on_host(self._vector) and not self.values.turn

    def is_past_turn(self) -> bool:
        return scalars.is_on_host(self._vector) and bool(self.values.turn)

    def relative(self, loss_weights: Tensor) -> Tensor:
        """[B]: each weight over the usual one, and 1 for a sample that has none."""
        usual = self.values.loss_weight.where(self.values.updates > 0, loss_weights.mean())
        return (loss_weights / usual).where(loss_weights > 0, 1)

    def sigma(self, parameters: int, given_bound: float | None) -> Tensor:
        values = self.values
        if given_bound is None:
            length = NOISE * values.bound * values.gain
        else:
            length = NOISE_ALONE * (BOUND * values.scale).clamp(max=given_bound)
        return length.where(values.turn > 0, 0) / math.sqrt(parameters)

    def statistics(self, norms: Tensor, loss_weights: Tensor | None) -> Tensor:
        """Sums over a batch, for `update`. `norms` [B] are as the loss weights them."""
        values, ones = self.values, torch.ones_like(norms)
        relative = ones if loss_weights is None else self.relative(loss_weights)
        own = (norms / relative).clamp_(max=SPIKE * values.scale).add_(norms * 0)
        lengths = own * relative, own.clamp(max=values.bound) * relative
        in_scales = own / values.scale
        bands = (in_scales > least for least in BANDS)
        weights = ones if loss_weights is None else loss_weights
        return torch.stack([ones, weights, own, own * own, *lengths, *bands]) @ weights.sign()

    def update(self, statistics: Tensor, step: Tensor, ranks: Ranks | None) -> None:
        """Take in a Group's statistics. `step` counts the steps before it, on the device."""
        old, is_due = self.values, _is_due(step)
        elapsed = step.to(self._vector.dtype) + 1
        if not self.is_past_turn():
            sums = torch.cat([statistics.to(self._vector), self.witness.report(old.updates)])
            new = self._updated(ranks.total(sums) if ranks else sums, elapsed)
            # An overflow under a GradScaler, or a Group with no gradient, says nothing.
            is_news = new.isfinite().all() & (old.turn == 0) & is_due
            torch.where(is_news, new, self._vector, out=self._vector)
        if not self.is_before_turn():
            shrunk = BOUND * old.scale * (old.turn / elapsed).pow_(DECAY).clamp_(min=FLOOR)
            torch.where((old.turn > 0) & is_due, shrunk, old.bound, out=old.bound)

    def _updated(self, sums: Tensor, elapsed: Tensor) -> Tensor:
        """The state after one more Group, before the turn."""
        old, vector = self.values, self._vector.clone()
        new = Values(*vector.unbind())
        samples, means = sums[0], sums[1:-3] / sums[0]
        weighted_lid, share, chance = sums[-3:].unbind()
        at_first = new.updates.add_(1).reciprocal()
        new.loss_weight.lerp_(means[0], at_first.clamp(min=0.02))
        vector[_QUICK].lerp_(means[1:5], at_first.clamp(min=PACE))
        torch.div(new.squared_norm, new.norm, out=new.scale)
        torch.mul(new.scale, BOUND, out=new.bound)
        torch.div(new.plain_length, new.clipped_length, out=new.gain).clamp_(max=1 / BOUND)

        # The longer a run, the more chances a flicker has to pass for a rise, so the windows grow.
        estimates = new.estimates.add_(share).clamp(min=1e-9)
        latest = torch.stack([weighted_lid / share.clamp(min=1e-9), new.scale])
        windows = [(estimates / part).clamp_(min=WINDOW).minimum(estimates) for part in (8, 2)]
        vector[_RECENT].lerp_(torch.cat([means[5:], latest]), share / windows[0])
        vector[_EARLIER].lerp_(latest, share / windows[1])
        torch.where(
            estimates > WINDOW, new.lid.minimum(old.lowest_lid), new.lid, out=new.lowest_lid
        )
        new.repeats.add_(chance * samples * torch.where(elapsed > WARM_UP, PERIOD, 1))

        turns = has_turned(new)
        torch.mul(elapsed, turns, out=new.turn)
        # The more misfits there are, the more of them are only hard, and the less they are muted.
        new.power.add_((1 - new.misfit) * turns)
        return vector

    def _hold(self, vector: Tensor) -> None:
        self._vector, self.values = vector, Values(*vector.unbind())


def _is_due(step: Any) -> Any:
    return (step < WARM_UP) | (step % PERIOD == 0)
