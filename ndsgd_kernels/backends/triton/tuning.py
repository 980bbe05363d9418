"""Chooses among a few tiles by timing them once on the user's GPU, and remembers it on disk."""

import hashlib
import math
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import torch
import triton
import triton.testing
from triton.runtime.cache import get_cache_manager

from ndsgd_kernels._version import __version__
from ndsgd_kernels.backends.triton.tiles import TILES

# Multiplications for one sample. Below this a launch outlasts its kernel, whichever the tile.
LEAST_WORK = 1 << 26
FILE = "tile.txt"

_chosen: dict[Hashable, str] = {}


def choose(
    names: Sequence[str], problem: Hashable, device: torch.device, run: Callable[[str], object]
) -> str:
    """The tile with which `run` is fastest on problems like this one, or the first if not tuning.

    Tiles sum in different orders, so a choice by timing can change a result's last bits.
    """
    if len(names) == 1 or not _is_enabled(device):
        return names[0]
    key = frozenset(names), problem, device
    if (name := _chosen.get(key)) is None:
        with torch.cuda.device(device):
            name = _recall_or_time(names, problem, run)
        if name is None:
            return names[0]
        _chosen[key] = name
    return name


def _is_enabled(device: torch.device) -> bool:
    repeatable = torch.are_deterministic_algorithms_enabled()
    return device.type == "cuda" and not repeatable and os.environ.get("NDSGD_AUTOTUNE") != "0"


def _recall_or_time(
    names: Sequence[str], problem: Hashable, run: Callable[[str], object]
) -> str | None:
    """None while a CUDA graph is being captured, which rules out timing."""
    tiles = [(name, TILES[name]) for name in sorted(names)]
    identity = torch.cuda.get_device_name(), triton.__version__, __version__, tiles, problem
    cache = get_cache_manager(hashlib.sha256(repr(identity).encode()).hexdigest())
    if (path := cache.get_file(FILE)) and (name := Path(path).read_text()) in names:
        return name
    if torch.cuda.is_current_stream_capturing():
        return None
    times = {name: _milliseconds(run, name) for name in names}
    name = min(times, key=times.__getitem__)
    if times[name] < math.inf:
        cache.put(name, FILE, binary=False)
    return name


def _milliseconds(run: Callable[[str], object], name: str) -> float:
    try:
        return triton.testing.do_bench(lambda: run(name), warmup=1, rep=5, return_mode="median")
    except (triton.OutOfResources, torch.OutOfMemoryError):
        return math.inf
