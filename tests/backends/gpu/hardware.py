"""What this machine's GPU ought to get, judged from the hardware and not by the library."""

import importlib.util

import torch

from ndsgd_kernels.backends.info import OPS


def suits_triton():
    """Without a GPU, the interpreter stands in for one."""
    if not torch.cuda.is_available():
        return True
    return not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0)


def expected_backends():
    """The backend of each op."""
    expected = dict.fromkeys(OPS, "triton" if suits_triton() else "portable")
    if importlib.util.find_spec("ndsgd_kernels.backends.cuda._native") and not torch.version.hip:
        expected["add_noise"] = "cuda"
    return expected
