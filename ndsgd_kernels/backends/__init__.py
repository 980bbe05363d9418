"""Chooses, for an op and a device, the module that holds its kernels."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

import torch

from ndsgd_kernels.backends import cpu, cuda, triton

PACKAGES = {
    "reference": "ndsgd_kernels.reference",
    "portable": "ndsgd_kernels.backends.portable",
    "cpu": "ndsgd_kernels.backends.cpu",
    "triton": "ndsgd_kernels.backends.triton",
    "cuda": "ndsgd_kernels.backends.cuda",
}
# Each op goes to the first backend that has it and can run. The reference has them all.
PREFERENCES = {"cpu": ("cpu", "reference"), "cuda": ("cuda", "triton", "portable", "reference")}
ELSEWHERE = ("portable", "reference")

_forced: ContextVar[str | None] = ContextVar("backend", default=None)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run the ops called in this block, by this thread, on the named backend.

    The names are "cpu", "triton", "cuda", "portable" and "reference". An op that the backend lacks
    goes to the next one.
    """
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
    for name in _having(op, PREFERENCES.get(device.type, ELSEWHERE)):
        if (obstacle := _obstacle(name, device)) is None:
            break
        obstacles.append(obstacle)
    return name, obstacles


def _having(op: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if importlib.util.find_spec(f"{PACKAGES[name]}.{op}")]


@functools.cache
def _kernels(op: str, device: torch.device, forced: str | None) -> ModuleType:
    if forced is None:
        name, obstacles = choose(op, device)
        if name in ELSEWHERE and obstacles:
            _warn_once(obstacles[-1])
    else:
        order = PREFERENCES["cpu" if forced == "cpu" else "cuda"]
        name = _having(op, order[order.index(forced) :])[0]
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
        return cpu.obstacle() if device.type == "cpu" else "it takes CPU tensors only"
    if name == "cuda":
        return cuda.obstacle(device) if device.type == "cuda" else "it takes CUDA tensors only"
    return triton.obstacle(device) if name == "triton" else None
