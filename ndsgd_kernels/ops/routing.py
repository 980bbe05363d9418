"""How a public function reaches its op's kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    DispatchKeySet,
    _dispatch_key_parse,
    _dispatch_keys,
    _dispatch_tls_local_include_set,
)
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function

from ndsgd_kernels import backends


def _keys(*names: str) -> int:
    sets = (DispatchKeySet(_dispatch_key_parse(name)) for name in names)
    return functools.reduce(DispatchKeySet.__or__, sets).raw_repr()


_PLAIN_THREAD = _keys("BackendSelect", "ADInplaceOrView")
PLAIN_TENSORS = {
    _keys(device, "ADInplaceOrView", f"Autograd{device}", f"Autocast{device}")
    for device in ("CPU", "CUDA")
}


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


def direct(op: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """`op` as a function that goes straight to `run`, its implementation, when nothing watches."""
    kinds = [str(argument.type) for argument in op._schema.arguments]
    singles = [place for place, kind in enumerate(kinds) if kind in ("Tensor", "Optional[Tensor]")]
    lists = [place for place, kind in enumerate(kinds) if kind == "List[Tensor]"]

    def call_op(*args: Any) -> Any:
        tensors = [args[i] for i in singles if i < len(args) and args[i] is not None]
        for place in lists:
            tensors += args[place]
        return (run if is_unobserved(tensors) else op)(*args)

    return call_op


def is_unobserved(tensors: list[Tensor]) -> bool:
    """Whether no gradient, compiler, profiler, mode or subclass would see an op being called."""
    if torch.compiler.is_compiling() or has_torch_function(tensors):
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if _dispatch_keys(tensor).raw_repr() not in PLAIN_TENSORS:
            return False
        if recording and tensor.requires_grad:
            return False
    if profiler._is_profiler_enabled:
        return False
    return _dispatch_tls_local_include_set().raw_repr() == _PLAIN_THREAD
