"""Triton kernels and their launchers. Importing a module here imports Triton."""

import functools
import importlib.util
import os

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
    return _failure_to_start(device)


@functools.cache
def _failure_to_start(device: torch.device) -> str | None:
    try:
        importlib.import_module(f"{__name__}.probe").probe(device)
    except Exception as error:  # Triton passes on whatever its compilers and the driver raise
        return (
            f"Triton cannot start. At run time it needs a C compiler, Python.h (python3-dev) and a "
            f"driver that knows the GPU. It raised {type(error).__name__}: {error}"
        )
    return None
