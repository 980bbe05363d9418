"""`add_noise(tensors, scales, stds, offsets, state)`: t = scale·t + std·z in place, for each t.

z is the Gaussian stream of `state` = (seed, step), read at offset + the element's row-major index.
A sixth argument, `strength`, is a float32 scalar on the device that multiplies every std, so that
the noise can be turned up or off without a value being read on the host.
"""

import math

import torch
from torch import Tensor

from ndsgd_kernels import backends
from ndsgd_kernels.ops.checks import check_writable
from ndsgd_kernels.ops.library import check_floats, check_same_device, define_direct

MAX_OFFSET = 1 << 62


def check_state(state: Tensor, name: str, tensor: Tensor) -> None:
    check_same_device("state", state, name, tensor)
    if state.dtype != torch.int64 or state.shape != (2,):
        raise ValueError(f"state must be int64 [2], got {state.dtype} {list(state.shape)}")


def _check(
    tensors: list[Tensor],
    scales: list[float],
    stds: list[float],
    offsets: list[int],
    state: Tensor,
    strength: Tensor | None = None,
) -> None:
    if not len(tensors) == len(scales) == len(stds) == len(offsets):
        raise ValueError("scales, stds and offsets must each have one entry for each of tensors")
    for tensor, std, offset in zip(tensors, stds, offsets, strict=True):
        check_floats("tensors", tensor)
        check_same_device("state", state, "one of tensors", tensor)
        if not 0 <= std < math.inf:
            raise ValueError(f"stds must be finite and at least 0, got {std}")
        if not 0 <= offset <= MAX_OFFSET:
            raise ValueError(f"offsets must be in [0, 2**62], got {offset}")
        check_writable("tensors", tensor)
    if strength is not None:
        check_same_device("strength", strength, "state", state)
        if strength.dtype != torch.float32 or strength.ndim:
            kind = f"{strength.dtype} {list(strength.shape)}"
            raise ValueError(f"strength must be a float32 scalar, got {kind}")
    if tensors:
        check_state(state, "tensors", tensors[0])


def _run(
    tensors: list[Tensor],
    scales: list[float],
    stds: list[float],
    offsets: list[int],
    state: Tensor,
    strength: Tensor | None = None,
) -> None:
    _check(tensors, scales, stds, offsets, state, strength)
    if tensors:
        backends.kernels("add_noise", state.device).add_noise(
            tensors, scales, stds, offsets, state, strength
        )
        torch.autograd.graph.increment_version(tensors)


add_noise = define_direct(
    "add_noise(Tensor(a!)[] tensors, float[] scales, float[] stds, int[] offsets, Tensor state,"
    " Tensor? strength=None) -> ()",
    _run,
    _check,
)
