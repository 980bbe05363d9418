"""The CUDA C++ kernel. Without a GPU, its threads run one after another on the host."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ndsgd_kernels.backends import cuda
from ndsgd_kernels.backends.cuda.add_noise import add_noise
from ndsgd_kernels.reference.add_noise import add_noise as reference
from tests.backends.gpu.compare import TOLERANCE, layouts, moved

ROOT = Path(__file__).parents[3]
BUILT = importlib.util.find_spec(f"{cuda.__name__}._native") is not None
needs_build = pytest.mark.skipif(not BUILT, reason="the CUDA extension was not built")


def check(tensors, offsets, *strength):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours, state = [moved(tensor, device) for tensor in tensors], torch.tensor([-3, 1 << 40])
    scales = [0.5 * (1 + i % 3) for i in range(len(tensors))]
    stds = [1.5 * (i % 9 != 8) for i in range(len(tensors))]
    add_noise(ours, scales, stds, offsets, *(each.to(device) for each in (state, *strength)))
    reference(tensors, scales, stds, offsets, state, *strength)
    for got, expected in zip(ours, tensors, strict=True):
        torch.testing.assert_close(got.cpu(), expected, rtol=TOLERANCE[got.dtype], atol=1e-5)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_nvcc_compiles_the_kernel_without_spills(tmp_path):
    command = ["nvcc", "-std=c++17", "-Icsrc", "-arch=sm_90", "-cubin", "-Werror=all-warnings"]
    command += ["-Xptxas=-warn-lmem-usage,-warn-spills", "-o", tmp_path / "kernel.cubin"]
    result = subprocess.run([*command, "csrc/cuda/add_noise.cu"], cwd=ROOT, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("required", [False, True])
def test_a_failing_nvcc_fails_the_build_only_if_cuda_is_required(tmp_path, required):
    pytest.importorskip("pybind11")
    (tmp_path / "nvcc").symlink_to(shutil.which("false"))
    settings = {"NDSGD_BUILD_TARGETS": "cuda", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    settings["NDSGD_REQUIRE_CUDA"] = str(int(required))
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True)
    assert bool(result.returncode) == required, result.stderr.decode()
    assert b"returned non-zero exit status" in result.stdout + result.stderr


@needs_build
def test_every_dtype_layout_and_offset_in_one_launch():
    tensors = [tensor for dtype in TOLERANCE for tensor in layouts(70, dtype=dtype)]
    check(tensors, [0, 127, 1 << 62, (1 << 36) - 50, 3, 5, 128] * len(TOLERANCE))


@needs_build
@pytest.mark.parametrize("strength", [0.0, 0.25])
def test_a_strength_on_the_device(strength):
    check([torch.randn(300), torch.randn(5)], [0, 300], torch.tensor(strength))


@needs_build
def test_more_tensors_than_one_table_holds():
    check([torch.randn(1 + i % 5) for i in range(500)], list(range(0, 3500, 7)))


@needs_build
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_driver_is_a_reason_and_not_a_crash():
    assert "driver" in cuda.native().obstacle(0) or "device" in cuda.native().obstacle(0)
