from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.ops import routing
from ndsgd_kernels.ops.checks import Tensors, as_list, check_grads
from ndsgd_kernels.ops.library import LIBRARY, define


def per_sample_norms(grads: Tensors) -> Tensor:
    """Each sample's Euclidean norm, [B].

    `grads` is a [B, ...] tensor, or a list or dict of them; one norm spans them all. The result is
    float32, or float64 if any of `grads` is.
    """
    return routing.call(_op, _run, as_list("grads", grads))


def per_row(values: Tensor, grad: Tensor) -> Tensor:
    """[B] values, shaped to broadcast against a [B, ...] tensor."""
    return values.view(-1, *[1] * (grad.ndim - 1))


def directions(grads: list[Tensor], norms: Tensor) -> list[Tensor]:
    """g / ‖g‖ in the dtype of `norms`, and zero for a zero gradient."""
    norms = norms.masked_fill(norms == 0, 1)
    return [grad / per_row(norms, grad) for grad in grads]


def _dtype(grads: list[Tensor]) -> torch.dtype:
    return torch.float64 if any(g.dtype == torch.float64 for g in grads) else torch.float32


def _run(grads: list[Tensor]) -> Tensor:
    check_grads(grads)
    norms = backends.kernels("per_sample_norms", grads[0].device).per_sample_norms(grads)
    return norms.to(_dtype(grads))


def _fake(grads: list[Tensor]) -> Tensor:
    check_grads(grads)
    return grads[0].new_empty(grads[0].shape[0], dtype=_dtype(grads))


def _save(ctx: Any, inputs: tuple[list[Tensor]], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[0])


def _backward(ctx: Any, upstream: Tensor) -> list[Tensor]:
    norms, *grads = ctx.saved_tensors
    return [unit * per_row(upstream, unit) for unit in directions(grads, norms)]


_op = define("per_sample_norms(Tensor[] grads) -> Tensor", _run, _fake)
torch.library.register_autograd(_op, _backward, setup_context=_save, lib=LIBRARY)
