"""Checks that the clipping ops share. Axis 0 of their tensors counts the samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.ops.library import check_floats, check_same_device

Tensors = Tensor | Sequence[Tensor] | Mapping[Any, Tensor]


def as_list(name: str, tensors: Tensors) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        tensors = [tensors]
    elif not isinstance(tensors, list | tuple | Mapping):
        kind = type(tensors).__name__
        raise TypeError(f"{name} must be a tensor, or a list or dict of tensors, got {kind}")
    values = list(tensors.values() if isinstance(tensors, Mapping) else tensors)
    if not values:
        raise ValueError(f"{name} must hold at least one tensor")
    for value in values:
        check_floats(name, value)
    return values


def check_grads(grads: list[Tensor]) -> None:
    if not grads:
        raise ValueError("grads must hold at least one tensor")
    first, batch = grads[0], None
    for grad in grads:
        check_floats("grads", grad)
        if not (shape := grad.shape):
            raise ValueError("grads must be [B, ...], with the samples first, got a scalar")
        if batch is None:
            batch = shape[0]
            continue
        check_same_device("one of grads", grad, "the first", first)
        if shape[0] != batch:
            sizes = f"{batch} and {shape[0]}"
            raise ValueError(f"grads must agree on the number of samples, got {sizes}")


def check_writable(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous() and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(f"{name} must not be expanded, as it is written in place; clone it")


def check_weights(weights: Tensor, name: str, samples: Tensor) -> None:
    check_same_device("weights", weights, name, samples)
    if weights.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"weights must be float32 or float64, got {weights.dtype}")
    if weights.shape != samples.shape[:1]:
        raise ValueError(f"weights must be [{samples.shape[0]}], got {list(weights.shape)}")


def check_pair(name: str, tensor: Tensor, g: Tensor) -> None:
    """Check a layer's input and its output gradient for a common float dtype and device."""
    check_floats(name, tensor)
    check_floats("g", g)
    check_same_device("g", g, name, tensor)
    if g.dtype != tensor.dtype:
        raise TypeError(f"g is {g.dtype}, but {name} is {tensor.dtype}")
