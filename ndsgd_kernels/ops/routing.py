"""How a public function reaches its op's kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKeySet, _dispatch_key_parse
from torch.autograd import forward_ad

from ndsgd_kernels import backends


def _keys(*names: str) -> DispatchKeySet:
    return functools.reduce(
        DispatchKeySet.__or__, (DispatchKeySet(_dispatch_key_parse(name)) for name in names)
    )


_PLAIN_THREAD = _keys("BackendSelect", "ADInplaceOrView")
_PLAIN_TENSOR = _keys("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU")


def call(op: Callable[..., Any], run: Callable[..., Any], tensors: list[Tensor], *rest: Any) -> Any:
    """`op(tensors, *rest)`, where `run` is the op's registered implementation."""
    if is_transformed():
        # A registered op gives a zero tangent in silence. Plain PyTorch supports every transform.
        with backends.backend("reference"):
            return run(tensors, *rest)
    # The dispatcher takes 10 µs, which is a seventh of clipping 128 × 10,000 values.
    return (run if is_unobserved(tensors) else op)(tensors, *rest)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_unobserved(tensors: list[Tensor]) -> bool:
    """Whether no gradient, compiler, tracer, mode or subclass would see an op being called."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return False
    for tensor in tensors:
        if tensor.requires_grad or torch._C._dispatch_keys(tensor) != _PLAIN_TENSOR:
            return False
    return torch._C._dispatch_tls_local_include_set() == _PLAIN_THREAD
