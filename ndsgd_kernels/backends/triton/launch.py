"""Launching a kernel on the right device, and the arithmetic of grids."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from ndsgd_kernels.backends.triton.table import Table

INTERPRETED = triton.knobs.runtime.interpret
# Few enough that tests on small tensors meet both split and unsplit work.
INTERPRETED_PROCESSORS = 2
# What the compile check, which launches on meta tensors, assumes: an H100.
ASSUMED_PROCESSORS = 132
MOST_SIGNATURES = 1 << 14  # each new shape adds one
PLAIN_VALUES = frozenset({int, bool, type(None), triton.language.dtype})

_compiled: dict[Hashable, tuple[Any, list[Any]]] = {}


def launch(
    kernel: Any, programs: int, device: torch.device, /, *args: Any, **constants: Any
) -> None:
    """Run `programs` programs on the current stream of `device`.

    The grid has one axis, because the other two end at 65,535.
    """
    if not programs:
        return
    if device.index is None or device.index == torch.cuda.current_device():
        start(kernel, programs, device.index, args, constants)
    else:
        with torch.cuda.device(device):
            start(kernel, programs, device.index, args, constants)


def start(
    kernel: Any, programs: int, index: int | None, args: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    """Finds the compiled kernel by the arguments' values, in half the time of Triton's analysis."""
    if INTERPRETED:
        with np.errstate(all="ignore"):  # it would warn of masked lanes
            kernel[programs,](*args, **constants)
        return
    key = kernel.fn, index, _signature(args), *constants.values()
    if (found := _compiled.get(key)) is None:
        if len(_compiled) >= MOST_SIGNATURES:
            _compiled.clear()
        named = [constants[name] for name in kernel.arg_names[len(args) :]]
        found = _compiled[key] = compile_for(kernel, args, constants), named
    compiled, named = found
    compiled[programs, 1, 1](*args, *named)


def compile_for(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    general = [arg.placeholder() if type(arg) is Table else arg for arg in args]
    return kernel.warmup(*general, grid=(1,), **constants)


def _signature(args: tuple[Any, ...]) -> Hashable:
    """All that Triton may specialise on: integers, and the types and alignment of the rest."""
    return tuple([arg if type(arg) in PLAIN_VALUES else _describe(arg) for arg in args])


def _describe(arg: Any) -> object:
    if isinstance(arg, Tensor):
        return arg.dtype, arg.data_ptr() % 16
    if type(arg) is Table:
        return len(arg)
    return _signature(arg) if isinstance(arg, tuple) else type(arg)


@functools.cache
def processors(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return INTERPRETED_PROCESSORS if device.type == "cpu" else ASSUMED_PROCESSORS


def splits_to_fill(device: torch.device, programs: int, most: int, per_processor: int = 4) -> int:
    """Into how many parts, `most` at most, to cut the work of each program to fill the GPU."""
    return max(1, min(most, per_processor * processors(device) // max(1, programs)))


def cdiv(total: int, step: int) -> int:
    return -(-total // step)


def round_up(total: int, step: int) -> int:
    return cdiv(total, step) * step


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def strides(tensor: Tensor) -> tuple[int, int, int]:
    """Of [B, T, C]. In a batch of one the first is arbitrary, and could cause a recompilation."""
    sample, position, channel = tensor.stride()
    return sample if tensor.shape[0] > 1 else tensor.numel(), position, channel
