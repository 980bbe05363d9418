"""A tensor that is broadcast over the samples: a bias, a scale, a token, a position table."""

import torch
from torch import Tensor

from ndsgd_kernels.clipping.rules.site import Grads, Site
from ndsgd_kernels.clipping.sample_grads import Dense

KINDS = ("Add", "Sub", "Mul", "Div", "Addcmul", "Where", "Expand", "Repeat", "PreluKernel")


def accepts(site: Site) -> bool:
    return site.vertex.kind != "PreluKernel" or site.inputs == [1]


def sample_grads(site: Site, grad: Tensor) -> Grads:
    return {index: summed(site, _unreduced(site, index, grad), index) for index in site.inputs}


def _unreduced(site: Site, index: int, grad: Tensor) -> Tensor:
    """The input's gradient before it is summed to the input's shape."""
    vertex = site.vertex
    if vertex.kind in ("Add", "Sub") and index == 1:
        return times(grad, vertex.setting("alpha") * (-1 if vertex.kind == "Sub" else 1))
    if vertex.kind == "Mul":
        return grad * _operand(site, ("other", "self")[index])
    if vertex.kind == "Div":
        if getattr(vertex.node, "_saved_rounding_mode", None):
            return torch.zeros_like(grad)
        divisor = _operand(site, "other")
        return (
            grad / divisor if index == 0 else -grad * (_operand(site, "self") / divisor / divisor)
        )
    if vertex.kind == "Addcmul" and index:
        return times(grad * vertex.saved(f"tensor{3 - index}"), vertex.setting("value"))
    if vertex.kind == "Where":
        condition = vertex.saved("condition").bool()
        return grad.masked_fill(condition if index else ~condition, 0)
    if vertex.kind == "PreluKernel":
        return grad * vertex.saved("self").clamp(max=0)
    return grad


def _operand(site: Site, name: str) -> Tensor:
    is_tensor = hasattr(site.vertex.node, f"_raw_saved_{name}")
    return site.vertex.saved(name) if is_tensor else site.vertex.setting(name)


def times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def summed(site: Site, grad: Tensor, index: int) -> Dense:
    """Sum an output-shaped gradient to the shape of an input, sample by sample."""
    target = site.vertex.input_shape(index)
    target = [1] * (grad.ndim - len(target)) + target
    if site.has_a_row_each and target[1:] == site.shape[1:] and target[0] == 1:
        return Dense(grad)
    grads = site.by_sample(grad)
    if site.vertex.kind == "Repeat":
        pairs = [(size // part, part) for size, part in zip(grads.shape[1:], target, strict=True)]
        grads = grads.reshape(site.batch, *(size for pair in pairs for size in pair))
        target = [size for part in target for size in (1, part)]
    return Dense(grads.sum_to_size(site.batch, *target))
