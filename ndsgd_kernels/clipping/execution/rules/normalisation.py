"""The scale and shift of LayerNorm, RMSNorm, GroupNorm and BatchNorm."""

import math

from torch import Tensor

from ndsgd_kernels.clipping.analysis.kinds import BATCH_NORMS, LAYER_NORMS, SYNC_BATCH_NORM
from ndsgd_kernels.clipping.analysis.use import ParameterUse
from ndsgd_kernels.clipping.execution.sample_grads import Dense, Grads
from ndsgd_kernels.clipping.execution.stacking import Stacking
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.ops.affine_sample_grads import affine_sample_grads

KINDS = (*LAYER_NORMS, *BATCH_NORMS, "NativeGroupNorm")


def accepts(use: ParameterUse) -> bool:
    return 0 not in use.inputs and (use.op.kind in LAYER_NORMS or use.last == 0)


def stacking(use: ParameterUse) -> Stacking | None:
    kind = use.op.kind
    statistics = ("result1",) if kind == "FusedRmsNorm" else ("result1", "result2")
    if kind == "NativeGroupNorm":
        return ("input", *statistics), use.op.setting("group")
    return (("input", *statistics), None) if kind in LAYER_NORMS else None


def sample_grads(use: ParameterUse, grad: Tensor) -> Grads:
    if use.op.kind in LAYER_NORMS:
        grads = _of_rows(use, grad)
    else:
        x, mean, rstd = _channel_statistics(use)
        x, grad = (each.reshape(*use.shape[:2], -1).mT for each in (x, grad))
        grads = list(map(use.sum_rows, _affine(x, grad, mean, rstd)))
    return {index: Dense(each) for index, each in enumerate(grads, start=1) if index in use.inputs}


def _affine(x: Tensor, grad: Tensor, mean: Tensor | None, rstd: Tensor) -> tuple[Tensor, Tensor]:
    dtype = accumulator(x.dtype)
    return affine_sample_grads(x, grad, None if mean is None else mean.to(dtype), rstd.to(dtype))


def _of_rows(use: ParameterUse, grad: Tensor) -> list[Tensor]:
    features = math.prod(use.op.input_shape(use.inputs[0]))
    is_ragged = use.segments is not None and use.axis == 0

    def grouped(tensor: Tensor, width: int) -> Tensor:
        if is_ragged:  # each row as a sample of its own, to be added up after
            return tensor.reshape(math.prod(use.shape[: use.last + 1]), -1, width)
        return use.by_sample(tensor).reshape(use.batch, -1, width)

    first = grouped(use.saved("result1"), 1)
    is_rms = use.op.kind == "FusedRmsNorm"
    statistics = (None, first) if is_rms else (first, grouped(use.saved("result2"), 1))
    grads = _affine(grouped(use.saved("input"), features), grouped(grad, features), *statistics)
    return list(map(use.sum_rows, grads) if is_ragged else grads)


def _channel_statistics(use: ParameterUse) -> tuple[Tensor, Tensor, Tensor]:
    """The input, and its mean and reciprocal deviation as [rows or 1, 1, channels]."""
    kind = use.op.kind
    if kind == SYNC_BATCH_NORM:
        x, _, mean, rstd, _ = use.saved("tensors")
    elif kind == "NativeGroupNorm":
        rows, channels = use.shape[:2]
        size = channels // use.setting("group")
        per_group = (use.saved(name)[..., None] for name in ("result1", "result2"))
        mean, rstd = (each.expand(-1, -1, size).reshape(rows, 1, channels) for each in per_group)
        return use.saved("input"), mean, rstd
    elif use.setting("training"):
        x, mean, rstd = map(use.saved, ("input", "result1", "result2"))
    else:
        x, mean, variance = map(use.saved, ("input", "running_mean", "running_var"))
        eps = use.setting("eps" if kind == "NativeBatchNorm" else "epsilon")
        rstd = (variance.to(accumulator(variance.dtype)) + eps).rsqrt()
    return x, mean.view(1, 1, -1), rstd.view(1, 1, -1)
