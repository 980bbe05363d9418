import importlib.util
import os
from contextlib import ExitStack

import pytest
import torch

import ndsgd_kernels as nk
from ndsgd_kernels.backends import cpu

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        importlib.import_module("tests.backends.gpu.interpreter").install()

if importlib.util.find_spec("hypothesis"):  # `make gpu-check` cannot install it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=20,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", *(f"cpu-{name}" for name in cpu.targets()), "triton"])
def device(request):
    """Runs the test on each backend and instruction set, and gives the device for its tensors."""
    name, _, target = request.param.partition("-")
    with ExitStack() as stack:
        stack.enter_context(nk.backend(name))
        if target:
            stack.enter_context(cpu.target(target))
        yield torch.device("cuda" if name == "triton" and torch.cuda.is_available() else "cpu")
