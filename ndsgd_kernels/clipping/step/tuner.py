"""Chooses C, σ and the turn when `attach` is not given them.

Until the turn, C follows the norms and there is no noise. The turn is the step at which the model
starts to memorise. From then on C shrinks, the samples above it count less and less, and the noise
comes in. docs/clipping.md gives the method and its reasons; bench/accuracy measures it.

The whole state is one vector on the device, which is updated in place and without a branch on its
values, so a step reads nothing on the host and can be captured in a CUDA graph.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ndsgd_kernels.clipping.distributed import Ranks
from ndsgd_kernels.clipping.step import scalars
from ndsgd_kernels.common.precision import widest
from ndsgd_kernels.ops.lid import lid

# The *scale* of the norms is mean(‖g‖²) / mean(‖g‖): the typical norm of the samples that carry
# the gradient. The mean and the median fall to zero once most samples are fitted; this does not.
BOUND = 0.4  # C, in units of the scale
MISFIT = 1 / 2  # a sample is not fitted above this norm,
FITTED = 1 / 64  # and is fitted with confidence below this one
SPIKE = 4  # a norm counts as at most this much, so that one outlier cannot move the scale far

# LID also rises on right labels, while a model is still finding features. But right labels let it
# grow confident, and wrong ones do not. So a small rise marks the turn only if most samples are
# stuck between misfit and fitted, and a large one only if next to none is fitted.
SMALL_RISE, MOST = 1.08, 0.5
LARGE_RISE, NEXT_TO_NONE = 1.3, 0.03
ROWS, NEIGHBOURS = 128, 20  # of each LID estimate, as in D2L

POWER = 1.5  # after the turn a sample's weight is min(1, C / ‖g‖) ** POWER,
DECAY = 1.5  # and C falls as (turn / step) ** DECAY
NOISE = 2.0  # σ·√parameters, in units of C
NOISE_ALONE = 6.0  # the same under a C that was given, where only the noise stops the memorising

WARM_UP, PERIOD = 8, 4  # every one of the first steps is watched, and then one in four
PACE = 0.25  # of the running means behind C
WINDOW = 7  # the fewest LID estimates that are averaged; later it is the last eighth of them


class Values(NamedTuple):
    """The state. The order is that of the stored vector."""

    bound: Any = math.inf  # C
    gain: Any = 1.0  # gives the clipped gradients the total length of the plain ones
    power: Any = 1.0
    turn: Any = 0.0  # its step, or 0 before it
    scale: Any = math.inf
    updates: Any = 0.0
    # Running means over the samples:
    norm: Any = 0.0
    squared_norm: Any = 0.0
    plain_length: Any = 0.0
    clipped_length: Any = 0.0
    loss_weight: Any = 0.0
    misfit: Any = 0.0
    fitted: Any = 0.0
    # Of the last layer's input:
    estimates: Any = 0.0
    lid: Any = 0.0
    lowest_lid: Any = 0.0


class Tuner:
    def __init__(self) -> None:
        self._hold(torch.tensor(Values(), dtype=torch.float64, device="cpu"))
        self._features: Tensor | None = None  # [ROWS, D], the newest first
        self._new_rows = 0

    def state_dict(self) -> dict[str, Any]:
        features = None if self._features is None else self._features.to("cpu", copy=True)
        values = dict(zip(Values._fields, self._vector.tolist(), strict=True))
        return {"values": values, "features": features, "new_rows": self._new_rows}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._hold(torch.tensor(Values(**saved["values"]), dtype=torch.float64, device="cpu"))
        self._features = None if saved["features"] is None else saved["features"].clone()
        self._new_rows = saved["new_rows"]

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
        shares = own > MISFIT * values.scale, own < FITTED * values.scale
        weights = ones if loss_weights is None else loss_weights
        return torch.stack([ones, own, own * own, *lengths, weights, *shares]) @ weights.sign()

    def no_statistics(self) -> Tensor:
        return self.statistics(self._vector[:0], None)

    def keep_features(self, features: Tensor | None, step: int) -> None:
        """Take in the last layer's input, [rows, D]. Small batches fill the estimate in turns."""
        if features is None:
            if step == WARM_UP and self._features is None:
                warnings.warn(
                    "attach finds no linear layer or convolution whose input it can read, so it "
                    "will clip, but never see the model start to memorise. Give it sigma",
                    stacklevel=2,
                )
            return
        rows = features[:: max(1, len(features) // ROWS)][:ROWS].to(self._vector.device)
        if self._features is None or self._features.shape[1] != rows.shape[1]:
            self._features = rows.new_zeros((ROWS, rows.shape[1]), dtype=torch.float32)
        kept = self._features = self._features.to(rows.device)
        kept.copy_(rows if len(rows) == ROWS else torch.cat([rows, kept[: ROWS - len(rows)]]))
        self._new_rows = min(ROWS, self._new_rows + len(rows))

    def update(self, statistics: Tensor, step: Tensor, ranks: Ranks | None) -> None:
        """Take in a Group's statistics. `step` counts the steps before it, on the device."""
        old, elapsed = self.values, step.to(self._vector.dtype) + 1
        if not self.is_past_turn():
            sums = torch.cat([statistics.to(self._vector), self._estimate_lid()])
            new = _watch(old, ranks.total(sums) if ranks else sums, elapsed)
            # An overflow under a GradScaler, or a Group with no gradient, says nothing.
            vector = torch.stack(new)
            is_news = vector.isfinite().all() & (old.turn == 0) & _is_due(step)
            torch.where(is_news, vector, self._vector, out=self._vector)
        if not self.is_before_turn():
            shrunk = BOUND * old.scale * (old.turn / elapsed) ** DECAY
            torch.where((old.turn > 0) & _is_due(step), shrunk, old.bound, out=old.bound)

    def _estimate_lid(self) -> Tensor:
        """[2]: share · LID and the share, which is how much of the estimate's rows is new."""
        share, self._new_rows = self._new_rows / ROWS, 0
        if not share or self._features is None:
            return self._vector.new_zeros(2)
        estimate = lid(self._features, NEIGHBOURS).nanmean().to(self._vector.dtype)
        is_valid = estimate.isfinite() & self._features[-1].any()
        return torch.stack([estimate.where(is_valid, 0), is_valid]) * share

    def _hold(self, vector: Tensor) -> None:
        self._vector, self.values = vector, Values(*vector.unbind())


def _is_due(step: Any) -> Any:
    return (step < WARM_UP) | (step % PERIOD == 0)


def _watch(old: Values, sums: Tensor, elapsed: Tensor) -> Values:
    """The state after one more Group, before the turn."""
    means, weighted_lid, share = sums[1:-2] / sums[0], sums[-2], sums[-1]
    updates, estimates = old.updates + 1, old.estimates + share
    latest = torch.stack([old.norm, old.squared_norm, old.plain_length, old.clipped_length])
    latest = latest.lerp(means[:4], updates.reciprocal().clamp(min=PACE))
    norm, squared_norm, plain_length, clipped_length = latest.unbind()
    # The longer a run, the more chances a flicker has to pass for a rise, so the window grows.
    pace = share / (estimates / 8).clamp(min=WINDOW).minimum(estimates).clamp(min=1e-9)
    slow = torch.stack([old.misfit, old.fitted, old.lid])
    slow = slow.lerp(torch.cat([means[5:], (weighted_lid / scalars.or_one(share))[None]]), pace)
    misfit, fitted, dimension = slow.unbind()
    lowest = dimension.minimum(old.lowest_lid).where(estimates > WINDOW, dimension)
    turns = (dimension > SMALL_RISE * lowest) & (misfit + fitted < 1 - MOST)
    turns |= (dimension > LARGE_RISE * lowest) & (fitted < NEXT_TO_NONE)
    scale = squared_norm / norm
    return Values(
        bound=BOUND * scale,
        gain=(plain_length / clipped_length).clamp(max=1 / BOUND),
        power=old.power.masked_fill(turns, POWER),
        turn=elapsed * turns,
        scale=scale,
        updates=updates,
        norm=norm,
        squared_norm=squared_norm,
        plain_length=plain_length,
        clipped_length=clipped_length,
        loss_weight=old.loss_weight.lerp(means[4], updates.reciprocal().clamp(min=0.02)),
        misfit=misfit,
        fitted=fitted,
        estimates=estimates,
        lid=dimension,
        lowest_lid=lowest,
    )
