import importlib.util
import warnings
from pathlib import Path

import pytest
import torch

import ndsgd_kernels as nk
from ndsgd_kernels import backends, reference
from ndsgd_kernels.backends import info

GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    """An H100 without the CUDA extension, for a test to alter."""
    pytest.importorskip("triton")
    importlib.import_module("ndsgd_kernels.backends.triton.knn")  # while the mode is the real one
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(backends.cuda, "obstacle", lambda device: "no extension")
    backends._kernels.cache_clear()
    backends._warn_once.cache_clear()
    yield monkeypatch
    backends._kernels.cache_clear()


def test_the_cuda_extension_serves_noise_and_triton_the_rest(machine):
    assert backends.choose("add_noise", GPU) == ("triton", ["no extension"])
    machine.setattr(backends.cuda, "obstacle", lambda device: None)
    assert backends.kernels("add_noise", GPU).__name__ == "ndsgd_kernels.backends.cuda.add_noise"
    assert backends.choose("knn", GPU) == ("triton", [])
    with nk.backend("cuda"):
        assert backends.kernels("knn", GPU).__name__ == "ndsgd_kernels.backends.triton.knn"


def test_an_old_gpu_falls_back_with_one_warning(machine):
    machine.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.warns(UserWarning, match="compute capability 8.0"):
        assert backends.kernels("knn", GPU).__name__ == "ndsgd_kernels.reference.knn"
    with warnings.catch_warnings(action="error"):
        backends.kernels("add_noise", GPU)


def test_triton_without_a_c_compiler_is_ruled_out(machine):
    machine.delenv("CC")
    machine.setenv("PATH", "")
    name, (obstacle,) = backends.choose("lid", GPU)
    assert name == "reference"
    assert "C compiler" in obstacle


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_forced_backend_that_cannot_run_says_why(machine, name):
    with nk.backend(name), pytest.raises(RuntimeError, match=f"'{name}'.*takes CUDA tensors"):
        nk.per_sample_norms(torch.ones(2, 3))


def test_info_lists_every_op_and_each_has_a_triton_module():
    modules = {path.stem for path in Path(reference.__file__).parent.glob("*.py")}
    assert set(info.OPS) == {
        name for name in modules if importlib.util.find_spec(f"ndsgd_kernels.ops.{name}")
    } - {"__init__"}
    text = info.describe()
    for op in info.OPS:
        assert op in text
        assert importlib.util.find_spec(f"ndsgd_kernels.backends.triton.{op}")


def test_info_says_why_a_gpu_does_not_get_the_first_choice(machine):
    class Properties:
        name, major, minor = "H100", 9, 0

    machine.setattr(torch.cuda, "device_count", lambda: 1)
    machine.setattr(torch.cuda, "get_device_properties", lambda index: Properties)
    section = info.describe().partition("cuda:0 (H100, sm_90)")[2]
    assert "backend triton, the first choice:\n    per_sample_norms" in section
    assert "backend triton, because no extension:\n    add_noise" in section
