"""A tensor that is broadcast over the samples: a bias, a scale, a token, a position table."""

import torch
from torch import Tensor

from ndsgd_kernels.clipping._torch import saved
from ndsgd_kernels.clipping._torch.nodes import Shape
from ndsgd_kernels.clipping.analysis.use import ParameterUse
from ndsgd_kernels.clipping.execution.sample_grads import Dense, Grads
from ndsgd_kernels.clipping.execution.stacking import Stacking

KINDS = ("Add", "Sub", "Mul", "Div", "Addcmul", "Where", "Expand", "Repeat", "PreluKernel")


def accepts(use: ParameterUse) -> bool:
    if use.op.kind == "Repeat" and use.segments is not None:
        return False
    return (use.op.kind != "PreluKernel" or use.inputs == [1]) and spans_no_row(use, use.inputs)


def spans_no_row(use: ParameterUse, inputs: list[int]) -> bool:
    """Whether these inputs are the same along all the axes that the samples are spread over."""
    shapes = (_aligned(use.op.input_shape(index), len(use.shape)) for index in inputs)
    return all(set(shape[use.axis + 1 : use.last]) <= {1} for shape in shapes)


def stacking(use: ParameterUse) -> Stacking | None:
    op = use.op
    if op.kind == "Add":
        return (), op.setting("alpha")
    if op.kind == "Mul" and op.operand_shapes[1 - use.inputs[0]] == use.shape:
        return (("other", "self")[use.inputs[0]],), None
    return None


def sample_grads(use: ParameterUse, grad: Tensor) -> Grads:
    return {index: summed(use, _unreduced(use, index, grad), index) for index in use.inputs}


def _unreduced(use: ParameterUse, index: int, grad: Tensor) -> Tensor:
    """The input's gradient before it is summed to the input's shape."""
    op = use.op
    if op.kind in ("Add", "Sub") and index == 1:
        return times(grad, use.setting("alpha") * (-1 if op.kind == "Sub" else 1))
    if op.kind == "Mul":
        return grad * _operand(use, ("other", "self")[index])
    if op.kind == "Div":
        if use.setting("rounding_mode"):
            return torch.zeros_like(grad)
        divisor = _operand(use, "other")
        return grad / divisor if index == 0 else -grad * (_operand(use, "self") / divisor / divisor)
    if op.kind == "Addcmul" and index:
        return times(grad * use.saved(f"tensor{3 - index}"), use.setting("value"))
    if op.kind == "Where":
        condition = use.saved("condition").bool()
        return grad.masked_fill(condition if index else ~condition, 0)
    if op.kind == "PreluKernel":
        return grad * use.saved("self").clamp(max=0)
    return grad


def _operand(use: ParameterUse, name: str) -> Tensor:
    return use.saved(name) if saved.has(use.op.node, name) else use.setting(name)


def times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _aligned(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def summed(use: ParameterUse, grad: Tensor, index: int) -> Dense:
    """Sum an output-shaped gradient to the shape of an input, sample by sample."""
    target = _aligned(use.op.input_shape(index), grad.ndim)
    if use.has_a_row_each and target[1:] == use.shape[1:] and target[0] == 1:
        return Dense(grad)
    target = target[: use.axis] + target[use.last :]
    if use.segments is not None:
        rows = grad.flatten(use.axis, use.last)
        sizes = (*target[: use.axis], rows.size(use.axis), *target[use.axis + 1 :])
        return Dense(use.segments.sum(rows.sum_to_size(sizes).movedim(use.axis, 0)))
    grads = use.by_sample(grad)
    if use.op.kind == "Repeat":
        pairs = [(size // part, part) for size, part in zip(grads.shape[1:], target, strict=True)]
        grads = grads.reshape(use.batch, *(size for pair in pairs for size in pair))
        target = tuple(size for part in target for size in (1, part))
    return Dense(grads.sum_to_size(use.batch, *target))
