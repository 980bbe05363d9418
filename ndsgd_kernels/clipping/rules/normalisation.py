"""The scale and shift of LayerNorm, RMSNorm, GroupNorm and BatchNorm."""

import math

from torch import Tensor

from ndsgd_kernels.clipping.graph import Vertex
from ndsgd_kernels.clipping.ownership.kinds import BATCH_NORMS, LAYER_NORMS
from ndsgd_kernels.clipping.rules.site import Grads, Site
from ndsgd_kernels.clipping.sample_grads import Dense
from ndsgd_kernels.common.precision import accumulator
from ndsgd_kernels.ops.affine_sample_grads import affine_sample_grads

KINDS = (*LAYER_NORMS, *BATCH_NORMS, "NativeGroupNorm")


def accepts(site: Site) -> bool:
    return 0 not in site.inputs


def sample_grads(site: Site, grad: Tensor) -> Grads:
    vertex = site.vertex
    x = vertex.saved("input")
    if vertex.kind in LAYER_NORMS:
        features = math.prod(vertex.setting("normalized_shape"))
        x, grad = (site.by_sample(each).reshape(site.batch, -1, features) for each in (x, grad))
        grads = map(Dense, _affine(x, grad, *_row_statistics(site)))
    else:
        x, grad = (each.reshape(*site.shape[:2], -1).mT for each in (x, grad))
        grads = map(site.sum_rows, _affine(x, grad, *_channel_statistics(vertex)))
    return {index: each for index, each in enumerate(grads, start=1) if index in site.inputs}


def _affine(x: Tensor, grad: Tensor, mean: Tensor | None, rstd: Tensor) -> tuple[Tensor, Tensor]:
    dtype = accumulator(x.dtype)
    return affine_sample_grads(x, grad, None if mean is None else mean.to(dtype), rstd.to(dtype))


def _row_statistics(site: Site) -> tuple[Tensor | None, Tensor]:
    def statistic(name: str) -> Tensor:
        return site.by_sample(site.vertex.saved(name)).reshape(site.batch, -1, 1)

    if site.vertex.kind == "FusedRmsNorm":
        return None, statistic("result1")
    return statistic("result1"), statistic("result2")


def _channel_statistics(vertex: Vertex) -> list[Tensor]:
    if vertex.kind == "NativeGroupNorm":
        rows, channels = vertex.shapes[0][:2]
        per_group = (vertex.saved(name)[..., None] for name in ("result1", "result2"))
        size = channels // vertex.setting("group")
        return [each.expand(-1, -1, size).reshape(rows, 1, channels) for each in per_group]
    if vertex.setting("training"):
        return [vertex.saved(name).view(1, 1, -1) for name in ("result1", "result2")]
    variance = vertex.saved("running_var")
    eps = vertex.setting("eps" if vertex.kind == "NativeBatchNorm" else "epsilon")
    rstd = (variance.to(accumulator(variance.dtype)) + eps).rsqrt()
    return [vertex.saved("running_mean").view(1, 1, -1), rstd.view(1, 1, -1)]
