"""CPU kernels for ops that torch has on GPUs only, so that CPU tensors get their autograd nodes."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn import functional as F
from torch.nn.modules._functions import SyncBatchNorm

aten = torch.ops.aten


def _lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    i, f, c, o = gates.chunk(4, 1)
    i, f, c, o = i.sigmoid(), f.sigmoid(), c.tanh(), o.sigmoid()
    cy = f * cx + i * c
    return o * cy.tanh(), cy, torch.cat([i, f, c, o], 1)


def _lstm_cell_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    i, f, c, o = workspace.chunk(4, 1)
    grad_hy, grad_cy = (torch.zeros_like(cy) if g is None else g for g in (grad_hy, grad_cy))
    grad = grad_cy + grad_hy * o * (1 - cy.tanh() ** 2)
    parts = grad * c * i * (1 - i), grad * cx * f * (1 - f), grad * i * (1 - c**2)
    gates = torch.cat([*parts, grad_hy * cy.tanh() * o * (1 - o)], 1)
    return gates, grad * f, gates.sum(0) if has_bias else None


def _gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (xr, xz, xn), (hr, hz, hn) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hn], 1)


def _gru_cell_backward(grad, workspace, has_bias):
    r, z, n, hx, hn = workspace.chunk(5, 1)
    grad_n = grad * (1 - z) * (1 - n**2)
    grad_r, grad_z = grad_n * hn * r * (1 - r), grad * (hx - n) * z * (1 - z)
    of_input, of_hidden = (torch.cat([grad_r, grad_z, last], 1) for last in (grad_n, grad_n * r))
    biases = (of_input.sum(0), of_hidden.sum(0)) if has_bias else (None, None)
    return of_input, of_hidden, grad * z, *biases


def _others(x):
    return [0, *range(2, x.ndim)]


def _per_channel(values, x):
    return values.view(-1, *[1] * (x.ndim - 2))


def _stats(x, eps):
    variance, mean = torch.var_mean(x, _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    shares = (counts / counts.sum())[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(x, weight, bias, mean, invstd, eps):
    return F.batch_norm(x, mean, invstd**-2 - eps, weight, bias, eps=eps)


def _backward_reduce(grad, x, mean, invstd, weight, *wanted):
    total, centred = grad.sum(_others(x)), (grad * (x - _per_channel(mean, x))).sum(_others(x))
    return total, centred, centred * invstd, total.clone()


def _backward_elements(grad, x, mean, invstd, weight, total, centred, counts):
    scale = invstd if weight is None else invstd * weight
    slope = _per_channel(centred * invstd**2 / counts.sum(), x)
    shift = _per_channel(total / counts.sum(), x)
    return (grad - shift - (x - _per_channel(mean, x)) * slope) * _per_channel(scale, x)


def _miopen_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    return torch.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)


def _cudnn_batch_norm(x, *args):
    return *_miopen_batch_norm(x, *args), x.new_empty(0, dtype=torch.uint8)


def _batch_norm_backward(x, grad, weight, mean, variance, saved_mean, invstd, eps, *reserve):
    statistics = mean, variance, saved_mean, invstd
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def _rms_norm(x, shape, weight, eps):
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = (x.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return x * rstd if weight is None else x * rstd * weight, rstd


def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    unit, scaled = x * rstd, grad if weight is None else grad * weight
    along = (scaled * unit).mean(list(range(-len(shape), 0)), keepdim=True)
    of_weight = (grad * unit).sum_to_size(shape) if wanted[1] else None
    return (scaled - unit * along) * rstd, of_weight


KERNELS = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_elements,
    "cudnn_batch_norm": _cudnn_batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "miopen_batch_norm": _miopen_batch_norm,
    "miopen_batch_norm_backward": _batch_norm_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
}


def _fused_lstm_cell(x, state, w_ih, w_hh, b_ih=None, b_hh=None):
    """What ATen's LSTMCell does on CUDA."""
    gates = F.linear(x, w_ih), F.linear(state[0], w_hh)
    return aten._thnn_fused_lstm_cell(*gates, state[1], b_ih, b_hh)[:2]


def _fused_gru_cell(x, hx, w_ih, w_hh, b_ih=None, b_hh=None):
    return aten._thnn_fused_gru_cell(F.linear(x, w_ih), F.linear(hx, w_hh), hx, b_ih, b_hh)[0]


def _sync_batch_norm(layer, x):
    """SyncBatchNorm's training path, without its refusal of CPU tensors."""
    group = torch.distributed.group.WORLD
    tensors = layer.weight, layer.bias, layer.running_mean, layer.running_var
    return SyncBatchNorm.apply(x, *tensors, layer.eps, layer.momentum, group, group.size())


@contextmanager
def gpu_nodes():
    """LSTMCell, GRUCell and SyncBatchNorm build their CUDA graphs, and KERNELS can be called."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(torch._VF, "lstm_cell", _fused_lstm_cell, create=True),
        mock.patch.object(torch._VF, "gru_cell", _fused_gru_cell, create=True),
        mock.patch.object(torch.nn.SyncBatchNorm, "forward", _sync_batch_norm),
    ):
        for name, kernel in KERNELS.items():
            library.impl(name, kernel, "CPU")
        yield
