"""A kernel that does nothing, to learn whether Triton can build, load and launch one."""

import torch
import triton

from ndsgd_kernels.backends.triton.launch import launch


def probe(device: torch.device) -> None:
    launch(_nothing, 1, device, 0)


@triton.jit
def _nothing(unused):
    pass
