"""Triton kernels and their launchers. Importing a module here imports Triton."""

import importlib.util
import os
import shutil

import torch


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, if they cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":
        # Kernels that take many tensors get bare addresses, which the interpreter cannot copy.
        return None if device.type == "cpu" else "TRITON_INTERPRET=1 limits Triton to CPU tensors"
    if device.type != "cuda":
        return "it takes CUDA tensors, or CPU tensors when TRITON_INTERPRET=1"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler at run time; install gcc or clang"
    return None
