import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.common.results import empty_sums
from ndsgd_kernels.ops import routing
from ndsgd_kernels.ops.add_noise import check_state
from ndsgd_kernels.ops.checks import Tensors, as_list, check_grads, check_writable
from ndsgd_kernels.ops.library import LIBRARY, check_same_device, define
from ndsgd_kernels.ops.per_sample_norms import directions, per_row, per_sample_norms


def clip_accumulate(
    grads: Tensors,
    max_grad_norm: float,
    sigma: float = 0.0,
    out: Tensors | None = None,
    generator: torch.Generator | None = None,
) -> Any:
    """Σᵢ (gᵢ / max(1, ‖gᵢ‖ / max_grad_norm) + N(0, sigma²)), in the structure of `grads`.

    `grads` is a [B, ...] tensor, or a list or dict of them; one norm spans them all. The noise is
    drawn once, as N(0, B·sigma²), from a seed taken from `generator`. With `out`, the result is
    added to it in place.
    """
    tensors = as_list("grads", grads)
    _check_settings(max_grad_norm, sigma)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    targets = [] if out is None else _targets(out, grads, tensors)
    state = _draw_state(generator, tensors[0].device) if sigma else None
    sums = routing.call(_op, _run, tensors, float(max_grad_norm), float(sigma), state)
    if out is not None:
        torch._foreach_add_(targets, sums)
        return out
    if isinstance(grads, Mapping):
        return dict(zip(grads, sums, strict=True))
    if isinstance(grads, Tensor):
        return sums[0]
    return tuple(sums) if isinstance(grads, tuple) else sums


def _check_settings(max_grad_norm: float, sigma: float) -> None:
    for name, value in (("max_grad_norm", max_grad_norm), ("sigma", sigma)):
        if not isinstance(value, float | int | Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be above 0, got {max_grad_norm}")
    if not 0 <= sigma < math.inf:
        raise ValueError(f"sigma must be finite and at least 0, got {sigma}")


def _targets(out: Tensors, grads: Tensors, tensors: list[Tensor]) -> list[Tensor]:
    """The tensors of `out` in the order of `grads`, checked before any is written."""
    if isinstance(grads, Mapping) or isinstance(out, Mapping):
        if not (isinstance(grads, Mapping) and isinstance(out, Mapping)) or set(out) != set(grads):
            raise ValueError("out must have the structure and the keys of grads")
        out = [out[key] for key in grads]
    targets = as_list("out", out)
    if len(targets) != len(tensors):
        raise ValueError(f"out must hold {len(tensors)} tensors, as grads does, got {len(targets)}")
    for target, grad in zip(targets, tensors, strict=True):
        check_same_device("out", target, "grads", grad)
        check_writable("out", target)
        if target.dtype != grad.dtype:
            raise TypeError(f"out is {target.dtype}, but grads is {grad.dtype}")
        if target.shape != grad.shape[1:]:
            raise ValueError(f"out must be {list(grad.shape[1:])}, got {list(target.shape)}")
    return targets


def _draw_state(generator: torch.Generator | None, device: torch.device) -> Tensor:
    if generator is None:
        return torch.randint(2**63 - 1, (2,), device=device)
    state = torch.randint(2**63 - 1, (2,), generator=generator, device=generator.device)
    return state.to(device, non_blocking=not state.is_cuda)


def _check(grads: list[Tensor], max_grad_norm: float, sigma: float, state: Tensor | None) -> None:
    check_grads(grads)
    _check_settings(max_grad_norm, sigma)
    if state is not None:
        check_state(state, "grads", grads[0])
    elif sigma:
        raise ValueError("state must be given when sigma is above 0")


def _run(
    grads: list[Tensor], max_grad_norm: float, sigma: float, state: Tensor | None
) -> list[Tensor]:
    _check(grads, max_grad_norm, sigma, state)
    std = sigma * math.sqrt(grads[0].shape[0])
    kernels = backends.kernels("clip_accumulate", grads[0].device)
    return kernels.clip_accumulate(grads, max_grad_norm, std, state if std else None)


def _fake(
    grads: list[Tensor], max_grad_norm: float, sigma: float, state: Tensor | None
) -> list[Tensor]:
    _check(grads, max_grad_norm, sigma, state)
    return empty_sums(grads)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    grads, ctx.max_grad_norm, *_ = inputs
    ctx.save_for_backward(*grads)


def _backward(ctx: Any, upstream: list[Tensor]) -> tuple[list[Tensor], None, None, None]:
    """A clipped sample passes on only the part of `upstream` that is orthogonal to it."""
    grads = list(ctx.saved_tensors)
    norms = per_sample_norms(grads)
    weights = 1 / (norms / ctx.max_grad_norm).clamp(min=1)
    pairs = list(zip(directions(grads, norms), upstream, strict=True))
    along = torch.stack([(unit * up)[..., None].flatten(1).sum(1) for unit, up in pairs]).sum(0)
    along = along.masked_fill(norms <= ctx.max_grad_norm, 0)
    results = [per_row(weights, unit) * (up - per_row(along, unit) * unit) for unit, up in pairs]
    return results, None, None, None


_op = define(
    "clip_accumulate(Tensor[] grads, float max_grad_norm, float sigma, Tensor? state) -> Tensor[]",
    _run,
    _fake,
)
torch.library.register_autograd(_op, _backward, setup_context=_save, lib=LIBRARY)
