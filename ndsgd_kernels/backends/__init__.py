"""Chooses, for an op and a device, the module that holds its kernels."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

import torch

from ndsgd_kernels.backends import cpu

PACKAGES = {
    "reference": "python_fallback",
    "cpu": "ndsgd_kernels.backends.cpu",
    "triton": "ndsgd_kernels.backends.triton",
}

_forced: ContextVar[str | None] = ContextVar("backend", default=None)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run the ops called in this block, by this thread, on the named backend."""
    if name not in PACKAGES:
        raise ValueError(f"name must be one of {', '.join(PACKAGES)}, got {name!r}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def kernels(op: str, device: torch.device) -> ModuleType:
    """The module named `op` of the backend that serves `device`."""
    return _kernels(op, device.type, _forced.get())


@functools.cache
def _kernels(op: str, device_type: str, forced: str | None) -> ModuleType:
    name = forced or _default(device_type)
    if obstacle := _obstacle(name, device_type):
        raise RuntimeError(f"backend {name!r} cannot run on {device_type} tensors: {obstacle}")
    return importlib.import_module(f"{PACKAGES[name]}.{op}")


@functools.cache
def _default(device_type: str) -> str:
    name = {"cpu": "cpu", "cuda": "triton"}.get(device_type, "reference")
    if obstacle := _obstacle(name, device_type):
        warnings.warn(f"ndsgd_kernels uses its slow PyTorch fallback: {obstacle}", stacklevel=2)
        return "reference"
    return name


def _obstacle(name: str, device_type: str) -> str | None:
    if name == "cpu":
        if device_type != "cpu":
            return "it takes CPU tensors only"
        if not cpu.targets():
            return "the C++ extension was not built; install a C++17 compiler and reinstall"
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        if device_type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            return "it takes CUDA tensors, or CPU tensors when TRITON_INTERPRET=1"
    return None
