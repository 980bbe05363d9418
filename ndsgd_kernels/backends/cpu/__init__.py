"""Launchers of the C++ kernels, and the choice among their builds for each instruction set."""

import ctypes
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

import torch

_forced: ContextVar[str | None] = ContextVar("target", default=None)


@functools.cache
def obstacle() -> str | None:
    """Why the C++ kernels cannot run, or None if they can."""
    if not importlib.util.find_spec(f"{__name__}._baseline"):
        return "the C++ extension was not built; install a C++17 compiler and reinstall"
    try:
        _load(_built()[0])
    except (ImportError, OSError, AttributeError) as error:  # the last: torch lacks a function
        return f"the C++ extension was built, but failed to load: {error}"
    return None


@functools.cache
def targets() -> tuple[str, ...]:
    """The instruction sets that were built and that this processor runs, best first."""
    return () if obstacle() else _built()


def _built() -> tuple[str, ...]:
    supported = _load("baseline").supported_targets()
    return tuple(name for name in supported if importlib.util.find_spec(f"{__name__}._{name}"))


@contextmanager
def target(name: str) -> Iterator[None]:
    """Run the C++ kernels called in this block on the named instruction set."""
    if name not in targets():
        raise ValueError(f"name must be one of {', '.join(targets())}, got {name!r}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def native() -> ModuleType:
    """The extension module to call."""
    return _load(_forced.get() or targets()[0])


@functools.cache
def _load(name: str) -> ModuleType:
    module = importlib.import_module(f"{__name__}._{name}")
    libtorch = ctypes.CDLL(torch._C.__file__)
    functions = libtorch.torch_parallel_for, libtorch.torch_get_num_threads
    module.use_torch_threads(*(ctypes.cast(f, ctypes.c_void_p).value for f in functions))
    return module
