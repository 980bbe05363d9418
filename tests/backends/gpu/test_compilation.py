"""Every launch configuration compiles for real GPUs, whether or not one is here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Bytes that a program may have.
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
MMA = {80: "mma", 86: "mma", 90: "wgmma"}
FLOAT64_MMA = {80: "mma", 86: None, 90: "mma"}
ON_TENSOR_CORES = ("_gram", "_products", "_weighted_weight_grad", "_group_minima", "_collect")
# Where loads need not be vectors: odd widths, and kernels that take any alignment.
UNALIGNED_WORKLOADS = ("clip-narrow-odd", "conv-odd", "conv-stem", "knn-few-queries")
SCALAR_KERNELS = ("_add_noise", "_combine_norms", "_copy")


def faults(arch, workload, kernel, shared, spilled, mma, vector_loads, recompiled, **_):
    if shared > SHARED_MEMORY[arch]:
        yield f"needs {shared} bytes of shared memory"
    if spilled:
        yield f"spills {spilled} bytes"
    if recompiled:
        yield "compiles again for another batch size"
    if kernel in ON_TENSOR_CORES and workload != "conv-depthwise":
        wanted = (FLOAT64_MMA if workload.endswith("f64") else MMA)[arch]
        if mma != wanted:
            yield f"uses {mma} instead of {wanted}"
    if not (vector_loads or workload in UNALIGNED_WORKLOADS or kernel in SCALAR_KERNELS):
        yield "has no 16-byte loads"


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_every_configuration_fits_the_gpu(arch):
    command = [sys.executable, "-m", "tests.backends.gpu.compiler", str(arch)]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    *rows, unused = map(json.loads, result.stdout.splitlines())
    found = [f"{r['workload']}: {r['kernel']} {f}" for r in rows for f in faults(arch, **r)]
    assert not found, "\n".join(found)
    assert not unused, "no workload reaches these tiles"
