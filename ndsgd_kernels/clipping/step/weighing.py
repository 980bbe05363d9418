"""From the norms of a batch's gradients to the weights of its samples."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ndsgd_kernels.clipping.step.settings import LayerValues, Reweight, longest_prefix
from ndsgd_kernels.clipping.step.state import State


@dataclass
class Weighing:
    """What one backward found and did. Each tensor is [B], and each dict is by layer."""

    norms: Tensor
    layer_norms: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    shrinkage: list[Tensor] = field(default_factory=list)  # below 1 where a sample was clipped


def layers_of(state: State, bounds: LayerValues, names: dict[int, str]) -> dict[int, str]:
    """The layer whose norm each parameter counts in, by the parameter's id."""
    layers = {"", *bounds, *state.settings.norm_layers}
    if len(layers) == 1:
        return dict.fromkeys(names, "")
    if "" not in bounds:
        bounds.by_parameter(names.values())  # raises for a parameter that has no bound
    return {key: longest_prefix(name, layers) or "" for key, name in names.items()}


def weigh(
    state: State,
    bounds: LayerValues,
    layer_norms: dict[str, Tensor],
    loss_weights: Tensor | None,
) -> Weighing:
    settings, tuner = state.settings, state.tuner
    norms = _joint_norms(list(layer_norms.values()))
    if settings.reweight is not None or settings.only_measures:
        own = _call(settings.reweight or torch.ones_like, norms)
        return Weighing(norms, layer_norms, dict.fromkeys(layer_norms, own), [own])
    # A sample that the loss weights twice may reach twice the bound, or clipping would undo it.
    relative = 1 if loss_weights is None else tuner.relative(loss_weights)
    if settings.chooses_bound:
        shrinkage = _shrinkage(tuner.values.bound * relative, norms)
        weights = shrinkage.pow(tuner.values.power).mul_(tuner.values.gain)
        return Weighing(norms, layer_norms, dict.fromkeys(layer_norms, weights), [shrinkage])
    sharing_a_bound = defaultdict(list)
    for layer in layer_norms:
        sharing_a_bound[bounds.layer_of(layer)].append(layer)
    result = Weighing(norms, layer_norms)
    for key, layers in sharing_a_bound.items():
        joint = _joint_norms([layer_norms[layer] for layer in layers])
        result.shrinkage.append(_shrinkage(bounds[key] * relative, joint))
        result.weights |= dict.fromkeys(layers, result.shrinkage[-1])
    return result


def _joint_norms(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(parts).norm(dim=0)


def _shrinkage(bound: float | Tensor, norms: Tensor) -> Tensor:
    """min(1, C / norm). Adding 0 · norm turns an overflow into NaN, which a 0 would hide."""
    return (bound / norms).clamp_(max=1).add_(norms * 0)


def _call(reweight: Reweight, norms: Tensor) -> Tensor:
    weights = reweight(norms.clone())
    if not isinstance(weights, Tensor) or weights.shape != norms.shape:
        got = list(weights.shape) if isinstance(weights, Tensor) else type(weights).__name__
        raise ValueError(f"reweight must return a tensor of shape {list(norms.shape)}, got {got}")
    # A sample without a gradient adds nothing, even at a weight of 1 / 0.
    return weights.to(norms).where((norms != 0) | weights.isfinite().to(norms.device), 0)
