"""Chooses, for an op and a device, the module that holds its kernels."""

import functools
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

import torch

from ndsgd_kernels.backends import cpu, cuda, triton

PACKAGES = {
    "reference": "ndsgd_kernels.reference",
    "cpu": "ndsgd_kernels.backends.cpu",
    "triton": "ndsgd_kernels.backends.triton",
    "cuda": "ndsgd_kernels.backends.cuda",  # with Triton for the ops that it lacks
}
PREFERENCES = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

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
    return _kernels(op, device, _forced.get())


def choose(op: str, device: torch.device) -> tuple[str, list[str]]:
    """The backend that runs `op` unless one is forced, and what rules out each better one."""
    obstacles: list[str] = []
    for name in PREFERENCES.get(device.type, ()):
        if name == "cuda" and op not in cuda.OPS:
            continue
        if (obstacle := _obstacle(name, device)) is None:
            return name, obstacles
        obstacles.append(obstacle)
    return "reference", obstacles


@functools.cache
def _kernels(op: str, device: torch.device, forced: str | None) -> ModuleType:
    if forced is None:
        name, obstacles = choose(op, device)
        if name == "reference" and obstacles:
            _warn_once(obstacles[-1])
    else:
        name = "triton" if forced == "cuda" and op not in cuda.OPS else forced
        if obstacle := _obstacle(name, device):
            raise RuntimeError(
                f"backend {forced!r} cannot run on {device.type} tensors: {obstacle}"
            )
    return importlib.import_module(f"{PACKAGES[name]}.{op}")


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"ndsgd_kernels uses its slow PyTorch fallback: {obstacle}", stacklevel=2)


def _obstacle(name: str, device: torch.device) -> str | None:
    if name == "cpu":
        if device.type != "cpu":
            return "it takes CPU tensors only"
        if not cpu.targets():
            return "the C++ extension was not built; install a C++17 compiler and reinstall"
    if name == "cuda":
        return cuda.obstacle(device) if device.type == "cuda" else "it takes CUDA tensors only"
    return triton.obstacle(device) if name == "triton" else None
