import importlib.util
import subprocess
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
    for module in ("knn", "add_noise", "probe"):  # while the mode is the real one
        importlib.import_module(f"ndsgd_kernels.backends.triton.{module}")
    monkeypatch.setattr(backends.triton.probe, "probe", lambda device: None)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(backends.cuda, "obstacle", lambda device: "no extension")
    caches = backends._kernels, backends._warn_once, backends.triton._failure_to_start
    for cache in caches:
        cache.cache_clear()
    yield monkeypatch
    for cache in caches:
        cache.cache_clear()


def test_the_cuda_extension_serves_noise_and_triton_the_rest(machine):
    assert backends.choose("add_noise", GPU) == ("triton", ["no extension"])
    machine.setattr(backends.cuda, "obstacle", lambda device: None)
    assert backends.kernels("add_noise", GPU).__name__ == "ndsgd_kernels.backends.cuda.add_noise"
    assert backends.choose("knn", GPU) == ("triton", [])
    with nk.backend("cuda"):
        assert backends.kernels("knn", GPU).__name__ == "ndsgd_kernels.backends.triton.knn"


@pytest.mark.parametrize(
    ("capability", "hip"), [((7, 5), None), ((7, 0), None), ((9, 4), "7.0")], ids=str
)
def test_a_t4_a_v100_and_rocm_fall_back_with_one_warning(machine, capability, hip):
    machine.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    machine.setattr(torch.version, "hip", hip)
    with pytest.warns(UserWarning, match="NVIDIA GPU of compute capability 8.0"):
        assert backends.kernels("knn", GPU).__name__ == "ndsgd_kernels.backends.portable.knn"
    with warnings.catch_warnings(action="error"):
        assert ".portable." in backends.kernels("outer_squared_norms", GPU).__name__


def test_other_accelerators_get_the_portable_backend():
    assert backends.choose("conv_squared_norms", torch.device("mps")) == ("portable", [])


def test_a_triton_that_cannot_start_is_ruled_out_with_its_error(machine):
    def probe(device):
        raise subprocess.CalledProcessError(1, "gcc")

    machine.setattr(backends.triton.probe, "probe", probe)
    name, (obstacle,) = backends.choose("weighted_sum", GPU)
    assert name == "portable"
    assert "Python.h" in obstacle
    assert "'gcc' returned non-zero" in obstacle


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
