import importlib.util
import os
import sys
from contextlib import ExitStack

import pytest
import torch

import ndsgd_kernels as nk
from ndsgd_kernels.backends import cpu
from tests.backends.gpu.hardware import suits_triton

MOST_POISONED_BYTES = 1 << 28  # tests of 64-bit offsets rely on memory that is never touched

os.environ["HF_HUB_OFFLINE"] = "1"  # no test may depend on a model hub

if torch.cuda.is_available():
    torch.backends.cudnn.allow_tf32 = False  # on by default, and good to 1e-3 only
else:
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


def pytest_configure(config):
    config.addinivalue_line("markers", "clipping_op: `device` also runs the portable backend")


def pytest_generate_tests(metafunc):
    if "device_backend" in metafunc.fixturenames:
        names = ["reference", *(f"cpu-{name}" for name in cpu.targets()), "triton"]
        if metafunc.definition.get_closest_marker("clipping_op"):
            names.append("portable")
        metafunc.parametrize("device_backend", names)


@pytest.fixture
def poisoned(monkeypatch):
    """Fresh tensors hold NaN, or the largest integer, so that an unwritten element shows."""

    def filling(allocate):
        def allocate_filled(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is torch.Tensor and tensor.nbytes <= MOST_POISONED_BYTES:
                if tensor.is_floating_point():
                    tensor.data.fill_(torch.nan)
                elif tensor.dtype in (torch.int32, torch.int64):
                    tensor.fill_(torch.iinfo(tensor.dtype).max)
            return tensor

        return allocate_filled

    for name in ("empty", "empty_like", "empty_permuted"):
        monkeypatch.setattr(torch, name, filling(getattr(torch, name)))
    monkeypatch.setattr(torch.Tensor, "new_empty", filling(torch.Tensor.new_empty))


@pytest.fixture
def device(device_backend, request):
    """Runs the test on each backend and instruction set, and gives the device for its tensors."""
    name, _, target = device_backend.partition("-")
    if name == "triton" and not suits_triton():
        pytest.skip("the Triton kernels do not serve this GPU")
    if "compil" not in request.node.name:  # Dynamo knows torch's functions by their identity
        request.getfixturevalue("poisoned")
    with ExitStack() as stack:
        stack.enter_context(nk.backend(name))
        if target:
            stack.enter_context(cpu.target(target))
        on_gpu = name in ("triton", "portable") and torch.cuda.is_available()
        yield torch.device("cuda" if on_gpu else "cpu")


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Accelerate keeps its settings in the process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
