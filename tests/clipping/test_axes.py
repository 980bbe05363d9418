"""Holds each entry of the table of axes against the probe, which knows nothing of any op."""

import pytest
import torch
from torch.nn import functional as F

from ndsgd_kernels.clipping.analysis import axes, kinds, probe
from ndsgd_kernels.clipping.analysis.graph import Graph, Snapshot
from ndsgd_kernels.clipping.analysis.layout import NOBODY, Layout
from tests.clipping.gpu_nodes import gpu_nodes

N = 4  # of every axis, so that a wrong one keeps its size
ids = torch.tensor([2, 0, 3, 1])
aten = torch.ops.aten


def t(ndim):
    return (torch.rand([N] * ndim, dtype=torch.float64) * 0.8 + 0.1).requires_grad_()


UNARY = """
    neg abs sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh erf erfc logit floor ceil round trunc sign sgn nan_to_num relu
    sigmoid tril triu lgamma clone
"""
ACTIVATIONS = """
    leaky_relu elu celu gelu silu mish logsigmoid softplus hardtanh hardsigmoid hardswish hardshrink
    softshrink rrelu
"""
BINARY = (
    "add sub rsub mul div pow atan2 logaddexp xlogy remainder fmod maximum minimum complex polar"
)
ALONG = """
    softmax log_softmax cumsum cumprod cummax cummin logcumsumexp sort sum nansum mean prod max min
    amax amin median var std var_mean std_mean logsumexp unbind
"""
POOLS = "max_pool avg_pool adaptive_max_pool adaptive_avg_pool"
LOSSES = """
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits
"""
SCALINGS = [(3, "nearest"), (4, "nearest"), (5, "nearest"), (4, "nearest-exact"), (3, "linear")]
SCALINGS += [(4, "bilinear"), (4, "bicubic"), (5, "trilinear")]


def copied(x, y):
    return (x * 1).copy_(y)


def examples(d):
    """Calls of every op, along axis d where it takes one."""
    index, mask = ids.expand(N, N, N), torch.rand(N, N, N) > 0.5
    yield from (getattr(torch, name)(t(3) + (name == "acosh")) for name in UNARY.split())
    yield from (getattr(F, name)(t(3)) for name in ACTIVATIONS.split())
    yield from (getattr(torch, name)(t(3), t(d + 1)) for name in BINARY.split())
    yield from (getattr(torch, name)(t(3), d) for name in ALONG.split())
    yield from (getattr(F, name)(t(2), t(2).detach(), reduction="none") for name in LOSSES.split())
    yield from (getattr(F, f"{p}{n}d")(t(n + 2), 2) for p in POOLS.split() for n in (2, 3))
    yield from (
        F.pad(t(n + 2), [1] * 2 * n, m) for n in (1, 2, 3) for m in ("reflect", "replicate")
    )
    yield from (F.interpolate(t(ndim), scale_factor=2, mode=mode) for ndim, mode in SCALINGS)
    yield from (F.interpolate(t(4), 2, mode=m, antialias=True) for m in ("bilinear", "bicubic"))
    yield from (t(3).clamp(0, 1), t(3).clamp_min(0), t(3).clamp_max(1), F.threshold(t(3), 0, 0))
    yield from (
        F.prelu(t(3), t(1)),
        torch.native_dropout(t(3), 0.5, True),
        t(3).masked_fill(mask, 0),
    )
    yield from (torch.where(mask, t(3), t(1)), t(3).lerp(t(2), t(1)), t(2)[:, None].expand(N, N, N))
    yield from (t(3).addcmul(t(2), t(1)), t(3).addcdiv(t(2), t(1)), copied(t(3), t(1)))
    yield from ((t(3) * 1).fill_(t(0)), (t(3) * 1).zero_(), t(2).repeat(N, 1, 1))
    yield from (t(2).t(), t(3).transpose(d, -1), t(3).permute(d, d - 2, d - 1), t(3).select(d, 1))
    yield from (t(3).narrow(d, 1, 2), t(3).split(2, d), t(3).split([1, 3], d), t(3).unfold(d, 2, 2))
    yield from (t(3).unsafe_split(2, d), t(3).unsafe_split_with_sizes([1, 3], d), F.glu(t(3), d))
    yield from (torch.cat([t(3), t(3)], d), torch.stack([t(2)] * N, d), aten._safe_softmax(t(3), d))
    yield from (t(3).flip(d), t(3).roll(1, d), t(3).topk(N, d), t(3).gather(d, index))
    yield from (t(3).index_select(d, ids), t(3).index_fill(d, ids[:1], 0), aten.norm(t(3), 2, [d]))
    yield from (t(3).scatter(d, index, t(3)), t(3).scatter_add(d, index, t(3)))
    yield from (t(3).scatter_reduce(d, index, t(3), "sum"), t(3).index_add(d, ids, t(3)))
    yield from (t(3).index_copy(d, ids, t(3)), t(3).index_reduce(d, ids, t(3), "mean"))
    yield from (t(3).slice_scatter(t(3), d), torch.linalg.vector_norm(t(3), dim=d, keepdim=True))
    yield from (torch.fft.irfft(torch.fft.fft(torch.fft.rfft(t(3), dim=d), dim=d), dim=d),)
    yield from (t(3)[(slice(None),) * d + (ids,)], t(3)[ids, :, ids], t(3)[:, ids[:, None], ids])
    yield from (t(3)[:, mask[0]], t(3).index_put((ids,), t(3)), t(3).masked_scatter(mask, t(3)))
    yield from (F.pad(t(3), (0, 0) * d + (1, -1)), F.conv1d(t(3), t(3), t(1), padding=2))
    yield from (F.group_norm(t(3), 2, t(1), t(1)), F.fold(F.unfold(t(4), 2), N, 2))
    yield from (F.pixel_unshuffle(F.pixel_shuffle(t(4), 2), 2), F.layer_norm(t(3), [N], t(1), t(1)))
    yield from (F.nll_loss(t(2), ids, reduction="none"), F.nll_loss(t(4), index, reduction="none"))
    yield from (F.multi_margin_loss(t(2), ids, reduction="none"), F.embedding(index, t(2)))
    yield from (F.grid_sample(t(n), t(n)[..., : n - 2], align_corners=True) for n in (4, 5))
    yield from (F.batch_norm(t(3), t(1).detach(), t(1).detach(), t(1), t(1)), t(2) @ t(2))
    yield from (t(2).addmm(t(2), t(2)), t(3) @ t(3), t(1).baddbmm(t(3), t(3)), t(2) @ t(1))
    yield from (
        F.bilinear(t(2), t(2), t(3)),
        torch.cdist(t(3), t(3), 1),
        F.embedding_bag(index[0], t(2)),
    )
    yield from (aten._euclidean_dist(t(2), t(2)), F.scaled_dot_product_attention(t(4), t(4), t(4)))
    yield aten._fused_rms_norm(t(3), [N], t(1), 0.1)
    gates = (
        torch.rand(N, size, dtype=torch.float64, requires_grad=True) for size in (16, 16, 12, 12)
    )
    yield aten._thnn_fused_lstm_cell(next(gates), next(gates), t(2))
    yield aten._thnn_fused_gru_cell(next(gates), next(gates), t(2))


# These have no node on a CPU, or only the tape makes them. Others test them through whole models.
WITHOUT_A_PLAIN_NODE = """
    Isin
    Pointwise Copy Bernoulli Normal Poisson Bucketize FloorDivide LogSigmoidForward FusedDropout
    Argmax Argmin Any All Multinomial NllLossForward NllLoss2DForward CdistForward
    EmbeddingBagForwardOnly IndexPutImpl MaxPool2D CudnnGridSampler CudnnBatchNorm MiopenBatchNorm
    SyncBatchNormBackward Linear GroupedMm ChunkedLogProbFunctionBackward HiddenGatesBackward
"""


def check(op):
    wanted = [index for index, edge in enumerate(op.inputs) if edge]
    result = op.shapes[0]
    for axis, size in enumerate(result):
        layout = Layout.along(result, axis)
        found = probe.gradient_owners(op, {0: layout}, wanted, size) if size > 1 else {}
        for index, owners in found.items():
            shape = op.input_shape(index)
            if (axis_map := axes.axis_map(op, index, shape, result)) is None:
                continue
            if claimed := axes.carry_backward(layout, axis_map, shape, result):
                is_right = (owners == claimed.owner_map(shape)) | (owners == NOBODY)
                assert is_right.all(), (op.kind, index, axis)
            elif axis_map[axis] is None and op.kind in kinds.MATMULS:
                assert (owners == probe.SEVERAL).all(), (op.kind, index, axis)


@pytest.mark.filterwarnings("ignore")
def test_the_table_agrees_with_the_probe():
    checked = set()
    with gpu_nodes():
        for result in (each for axis in range(3) for each in examples(axis)):
            snapshot = Snapshot([(result[0] if isinstance(result, tuple) else result).grad_fn])
            for op in Graph(snapshot).vertices:
                if op.kind in axes._RULES:
                    with torch.no_grad():
                        check(op)
                    checked.add(op.kind)
    elsewhere = kinds.ATTENTION | kinds.REGION_POOLS | set(WITHOUT_A_PLAIN_NODE.split())
    assert not axes._RULES.keys() - checked - elsewhere
