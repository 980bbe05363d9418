"""Matrix products with a shared factor: Linear, attention's projections, `@`, einsum, Bilinear."""

from torch import Tensor

from ndsgd_kernels.clipping.analysis.kinds import MATMULS
from ndsgd_kernels.clipping.analysis.use import ParameterUse
from ndsgd_kernels.clipping.execution.rules import broadcast
from ndsgd_kernels.clipping.execution.sample_grads import Grads, Outer, Ragged, SampleGrads, Stacked
from ndsgd_kernels.clipping.execution.stacking import Stacking

# A Linear node is what `F.linear` makes on Apple's GPUs, and on nested tensors.
KINDS = (*MATMULS, "Linear", "Trilinear")


def accepts(use: ParameterUse) -> bool:
    kind = use.op.kind
    if kind == "Linear":
        return 0 not in use.inputs and (use.segments is None or use.last == len(use.shape) - 2)
    if kind in ("Mv", "Trilinear"):
        return use.inputs == [1]
    return use.axis == use.last


def stacking(use: ParameterUse) -> Stacking | None:
    op = use.op
    if op.kind not in ("Mm", "Addmm") or len(op.inputs) - 2 in use.inputs:
        return None
    right = len(op.inputs) - 1
    if right not in use.inputs:
        return (), op.setting("beta")
    factors = (op.setting("alpha"), op.setting("beta")) if op.kind == "Addmm" else None
    return MATMULS[op.kind][:1], (factors, op.source(right)[0].kind)


def sample_grads(use: ParameterUse, grad: Tensor) -> Grads:
    kind = use.op.kind
    if kind == "Trilinear":
        left, right = use.saved("i1"), use.saved("i3")
        return {1: product(use, grad, (left[:, :, None] * right[:, None]).flatten(1))}
    if kind == "Linear":
        grads: Grads = {2: broadcast.summed(use, grad, 2)} if 2 in use.inputs else {}
        return grads | ({1: _linear(use, grad)} if 1 in use.inputs else {})
    has_bias = len(use.op.inputs) == 3
    grads = {}
    for index in use.inputs:
        if has_bias and index == 0:
            grads[0] = broadcast.summed(use, broadcast.times(grad, use.setting("beta")), 0)
        else:
            scaled = broadcast.times(grad, use.setting("alpha")) if has_bias else grad
            grads[index] = _factor(use, index, scaled, is_left=index == has_bias)
    return grads


def product(use: ParameterUse, rows: Tensor, columns: Tensor, flipped: bool = False) -> SampleGrads:
    """Σ rows[t] ⊗ columns[t] over each sample's t, from [all t, m] and [all t, n]."""
    if use.segments is not None:
        return Ragged(rows, columns, use.segments, flipped)
    return Outer(use.by_sample(rows, 0), use.by_sample(columns, 0), flipped)


def _linear(use: ParameterUse, grad: Tensor) -> SampleGrads:
    x = use.saved("input")
    if use.segments is not None and use.axis == 0:
        return product(use, grad.flatten(0, -2), x.flatten(0, -2))
    grad, x = (use.by_sample(each).reshape(use.batch, -1, each.size(-1)) for each in (grad, x))
    return Outer(grad, x)


def _factor(use: ParameterUse, index: int, grad: Tensor, is_left: bool) -> SampleGrads:
    data = use.saved(MATMULS[use.op.kind][is_left]).to_dense()
    grad = grad[:, None] if grad.ndim == 1 else grad
    # Both become [(stack,) T, features], with T the rows that the product sums over.
    rows, columns = (grad.mT, data.mT) if is_left else (data, grad)
    if rows.ndim == 3:
        if len(rows) > 1:
            return Stacked(use.by_sample(rows, 1), use.by_sample(columns, 1))
        rows, columns = rows[0], columns[0]
    # Linear multiplies by weight.T: sum in the weight's own order, so that .grad needs no copy.
    if use.op.source(index)[0].kind == "T":
        return product(use, columns, rows, flipped=True)
    return product(use, rows, columns)
