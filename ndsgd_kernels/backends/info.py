"""What `ndsgd info` prints."""

import importlib.util
import platform
import textwrap
from collections import defaultdict

import torch

from ndsgd_kernels import backends
from ndsgd_kernels._version import __version__
from ndsgd_kernels.backends import cpu

OPS = (
    "per_sample_norms",
    "clip_accumulate",
    "knn",
    "lid",
    "add_noise",
    "sample_squared_norms",
    "weighted_sum",
    "outer_squared_norms",
    "weighted_weight_grad",
    "conv_squared_norms",
    "conv_sample_grads",
    "weighted_conv",
    "affine_sample_grads",
    "embedding_squared_norms",
)


def describe() -> str:
    """The versions in use and, for each device, which backend runs each op and why."""
    triton = importlib.import_module("triton") if importlib.util.find_spec("triton") else None
    lines = [
        f"ndsgd_kernels {__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, "
        f"Triton {triton.__version__ if triton else 'not installed'}",
        *_device(torch.device("cpu"), f"{platform.machine()}, threads: {torch.get_num_threads()}"),
    ]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        lines += _device(torch.device("cuda", index), f"{gpu.name}, sm_{gpu.major}{gpu.minor}")
    if not torch.cuda.device_count():
        lines += ["", "cuda: torch finds no GPU"]
    return "\n".join(lines)


def _device(device: torch.device, hardware: str) -> list[str]:
    ops_by_choice = defaultdict(list)
    for op in OPS:
        name, reasons = backends.choose(op, device)
        ops_by_choice[name, tuple(reasons)].append(op)
    lines = ["", f"{device} ({hardware})"]
    for (name, obstacles), ops in ops_by_choice.items():
        why = f"because {', and '.join(obstacles)}" if obstacles else "the first choice"
        kernels = f" ({cpu.targets()[0]})" if name == "cpu" else ""
        lines.append(f"  backend {name}{kernels}, {why}:")
        lines += textwrap.wrap(", ".join(ops), 80, initial_indent="    ", subsequent_indent="    ")
    return lines
