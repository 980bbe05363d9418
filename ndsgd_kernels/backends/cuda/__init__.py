"""Launchers of the CUDA C++ kernels, which are built where nvcc is found."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch


@functools.cache
def native() -> ModuleType:
    return importlib.import_module(f"{__name__}._native")


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on a CUDA `device`, if they cannot."""
    if torch.version.hip:
        return "the CUDA extension needs an NVIDIA GPU"
    if importlib.util.find_spec(f"{__name__}._native") is None:
        return "the CUDA extension was not built; put nvcc 12.1 or later on the PATH and reinstall"
    try:
        module = native()
    except ImportError as error:
        return f"the CUDA extension does not load: {error}"
    with torch.cuda.device(device):
        reason = module.obstacle(torch.cuda.current_device())
    return reason and f"the CUDA extension does not suit this driver or GPU: {reason}"
