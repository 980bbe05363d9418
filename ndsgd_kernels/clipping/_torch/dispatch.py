"""Shows a callback the ATen ops behind a call, and what their schemas say."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Watcher = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # runs op(*args, **kwargs)


def watching(watcher: Watcher) -> AbstractContextManager[Any]:
    return _mode_type()(watcher)


@functools.cache
def _mode_type() -> type:
    base: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Watch(base):
        supports_higher_order_operators = True

        def __init__(self, watcher: Watcher) -> None:
            super().__init__()
            self.watcher = watcher

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # the caller has already left the compiler, and this saves 3 µs an op

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.watcher(op, args, kwargs or {})

    return Watch


def as_plain_tensors() -> AbstractContextManager[Any]:
    """A block in which tensor subclasses do not get to see torch's functions."""
    return torch._C.DisableTorchFunctionSubclass()


def base_of(view: Tensor) -> Tensor | None:
    return view._base


@dataclass(frozen=True)
class Schema:
    name: str  # without namespace or overload: "add_"
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    written: str | None  # the argument that the op changes in place
    is_pointwise: bool
    is_random: bool
    is_composite: bool  # made of other ops


@functools.cache
def schema_of(op: Any) -> Schema | None:
    """None for an op that takes functions, such as `cond`."""
    if (schema := getattr(op, "_schema", None)) is None:
        return None
    writes = (each for each in schema.arguments if each.alias_info and each.alias_info.is_write)
    return Schema(
        schema.name.rpartition("::")[2],
        tuple(each.name for each in schema.arguments),
        {each.name: each.default_value for each in schema.arguments if each.has_default_value()},
        next((each.name for each in writes), None),
        torch.Tag.pointwise in op.tags,
        torch.Tag.nondeterministic_seeded in op.tags,
        torch._C._dispatch_has_kernel(op.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"),
    )
