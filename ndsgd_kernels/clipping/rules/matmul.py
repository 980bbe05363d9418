"""Matrix products with a shared factor: Linear, attention's projections, `@` and einsum."""

from torch import Tensor

from ndsgd_kernels.clipping.ownership.kinds import MATMULS
from ndsgd_kernels.clipping.rules import broadcast
from ndsgd_kernels.clipping.rules.site import Grads, Site
from ndsgd_kernels.clipping.sample_grads import Outer, SampleGrads, Stacked

KINDS = tuple(MATMULS)


def accepts(site: Site) -> bool:
    return site.vertex.kind != "Mv" or site.inputs == [1]


def sample_grads(site: Site, grad: Tensor) -> Grads:
    vertex = site.vertex
    has_bias = len(vertex.inputs) == 3
    grads: Grads = {}
    for index in site.inputs:
        if has_bias and index == 0:
            grads[0] = broadcast.summed(site, broadcast.times(grad, vertex.setting("beta")), 0)
        else:
            scaled = broadcast.times(grad, vertex.setting("alpha")) if has_bias else grad
            grads[index] = _factor(site, index, scaled, is_left=index == has_bias)
    return grads


def _factor(site: Site, index: int, grad: Tensor, is_left: bool) -> SampleGrads:
    vertex = site.vertex
    data = vertex.saved(MATMULS[vertex.kind][is_left]).to_dense()
    grad = grad[:, None] if grad.ndim == 1 else grad
    # Both become [B, (stack,) T, features], with T the rows that the product sums over.
    rows, columns = (grad.mT, data.mT) if is_left else (data, grad)
    rows, columns = (site.by_sample(each, each.ndim - 2) for each in (rows, columns))
    if rows.ndim == 4:
        if rows.shape[1] > 1:
            return Stacked(rows, columns)
        rows, columns = rows[:, 0], columns[:, 0]
    # Linear multiplies by weight.T: sum in the weight's own order, so that .grad needs no copy.
    flipped = vertex.source(index)[0].kind == "T"
    return Outer(columns, rows, flipped) if flipped else Outer(rows, columns)
