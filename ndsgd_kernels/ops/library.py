"""Registration in the `torch.ops.ndsgd` namespace, and the argument checks that ops share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ndsgd_kernels.ops.routing import direct

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

LIBRARY = torch.library.Library("ndsgd", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an op for every device and return it. This costs less per call than `custom_op`."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ndsgd::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.ndsgd, name).default


def define_direct(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Register an op that has no gradient, and return a cheap way to call it, by position."""
    return direct(define(schema, run, fake), run)


def check_floats(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {tensor.dtype}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} is on {tensor.device}, but {other_name} is on {other.device}")
