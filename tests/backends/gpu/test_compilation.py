"""Every launch configuration compiles for real GPUs, whether or not one is here.

sm_90 takes every workload. The others take those that reach the largest tensor-core tiles, where
the generations differ, or all of them with NDSGD_COMPILE_ALL=1.
"""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")
from ndsgd_kernels.backends.triton.tiles import TILES
from tests.backends.gpu import stub_driver
from tests.backends.gpu.workloads import WORKLOADS

# Bytes that a program may have. sm_80's own limit is higher, but sm_86 and sm_89 run the same code.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
MMA = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma", 120: "mma.sync"}
FLOAT64_MMA = {80: "mma.sync", 90: "mma.sync"}  # on Blackwell it depends on the version of Triton
ON_TENSOR_CORES = ("_gram", "_products", "_weighted_weight_grad", "_group_minima", "_collect")
LARGEST = (
    *("linear-gram-odd", "linear-gram-f32", "linear-product-f16", "outer-f16", "outer-f32"),
    *("conv-grads-bf16", "knn-wide"),
)
# Where loads need not be vectors: odd widths, and kernels that take any alignment.
UNALIGNED_WORKLOADS = ("clip-narrow-odd", "conv-odd", "conv-stem", "knn-few-queries")
SCALAR_KERNELS = ("_add_noise", "_combine_norms", "_copy")
# Bytes. Tiles that spare sm_120 these few registers would be smaller on every other GPU too.
KNOWN_SPILLS = {(120, "conv-grads-bf16"): 24, (120, "conv-odd"): 80}


def faults(arch, workload, kernel, shared, spilled, mma, vector_loads, recompiled, **_):
    if shared > SHARED_MEMORY[arch]:
        yield f"needs {shared} bytes of shared memory"
    if spilled > KNOWN_SPILLS.get((arch, workload), 0):
        yield f"spills {spilled} bytes"
    if recompiled:
        yield "compiles again for another batch size"
    if kernel in ON_TENSOR_CORES and workload != "conv-depthwise":
        wanted = (FLOAT64_MMA if workload.endswith("f64") else MMA).get(arch, mma)
        if mma != wanted:
            yield f"uses {mma} instead of {wanted}"
    if not (vector_loads or workload in UNALIGNED_WORKLOADS or kernel in SCALAR_KERNELS):
        yield "has no 16-byte loads"


def compiled(arch, *workloads):
    output = stub_driver.run_module("tests.backends.gpu.compiler", arch, *workloads)
    rows = list(map(json.loads, output.splitlines()))
    found = [f"{r['workload']}: {r['kernel']} {f}" for r in rows for f in faults(arch, **r)]
    assert not found, "\n".join(found)
    return rows


def test_every_tile_compiles_for_sm_90_and_its_launcher_passes_the_right_arguments():
    assert {tile for row in compiled(90) for tile in row["tiles"]} == set(TILES)


@pytest.mark.parametrize("arch", [80, 100, 120])
def test_the_tiles_fit_the_other_gpus(arch):
    assert compiled(arch, *(WORKLOADS if os.environ.get("NDSGD_COMPILE_ALL") == "1" else LARGEST))


@pytest.mark.skipif(stub_driver.has_real_driver(), reason="the stub cannot replace a real driver")
def test_without_python_h_triton_is_ruled_out_and_does_not_crash(tmp_path):
    code = """
import sysconfig, torch, triton
from ndsgd_kernels.backends.triton import _failure_to_start
from tests.backends.gpu import stub_driver
triton.knobs.nvidia.libcuda_path = str(stub_driver.build().parent)
triton.runtime.driver.__class__.active = property(lambda _: stub_driver.nvidia.CudaDriver())
sysconfig.get_paths = lambda **_: {"include": "/nowhere"}
print(_failure_to_start(torch.device("meta")))
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, cwd=stub_driver.ROOT, env=environment, capture_output=True, text=True
    )
    assert "Python.h: No such file" in result.stderr
    assert "Triton cannot start" in result.stdout
