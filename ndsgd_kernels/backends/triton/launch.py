"""Launching a kernel on the right device, and the arithmetic of grids."""

import functools
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Few enough that tests on small tensors meet both split and unsplit work.
INTERPRETED_PROCESSORS = 2
# What the compile check, which launches on meta tensors, assumes: an H100.
ASSUMED_PROCESSORS = 132


def launch(
    kernel: Any, programs: int, device: torch.device, /, *args: Any, **constants: Any
) -> None:
    """Run `programs` programs on the current stream of `device`.

    The grid has one axis, because the other two end at 65,535.
    """
    if not programs:
        return
    context: Any = nullcontext()
    if device.type != "cuda":
        context = np.errstate(all="ignore")  # the interpreter would warn of masked lanes
    elif device.index != torch.cuda.current_device():
        context = torch.cuda.device(device)
    with context:
        kernel[programs,](*args, **constants)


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


def sample_stride(tensor: Tensor) -> int:
    """The stride of axis 0. In a batch of one it is arbitrary, and could cause a recompilation."""
    return tensor.stride(0) if tensor.shape[0] > 1 else tensor.numel()
