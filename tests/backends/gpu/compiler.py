"""Compiles what the real launchers launch, for a GPU that need not be there.

`python -m tests.backends.gpu.compiler ARCH [WORKLOAD ...]` prints a line of JSON for each kernel.
Without names it takes every workload and tries other batch sizes. For sm_90 it also launches the
kernels on the stub driver, unless a real driver is in its way.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from ndsgd_kernels.backends.triton import launch
from tests.backends.gpu import stub_driver, workloads
from tests.backends.gpu.workloads import WORKLOADS, prepare, tiles_used

OTHER_BATCHES = (1, 3, 48)
MULTIPLIERS = ("tcgen05.mma", "wgmma.mma_async", "mma.sync")  # the newest first


class AbsentGpu:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(arch):
    """From now on a launch only compiles its kernel, and adds it to the list returned."""
    triton.runtime.driver.set_active(AbsentGpu(arch))
    compiled = []

    def compile_only(kernel, programs, index, args, constants):
        compiled.append(launch.compile_for(kernel, args, constants))

    launch.start = compile_only
    return compiled


def resources(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "mma": next((name for name in MULTIPLIERS if name in ptx), None),
        "vector_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", ptx)),
    }


def compile_smallest():
    """Triton turns a size of 1 into a constant, which the interpreter never does."""
    dtype = torch.float32
    with torch.device("meta"):
        calls = [
            workloads.clip(1, [1], dtype),
            workloads.linear(1, 1, 1, 1, dtype),
            workloads.linear(1, 2, 1, 1, dtype),
            workloads.outer(1, 1, 1, 1, dtype),
            workloads.conv("sample_grads", 1, 1, 1, 1, dtype),
            workloads.conv("squared_norms", 1, 99, 99, 1, dtype),
            workloads.layer_norm(1, 1, 1, dtype),
            workloads.embedding(1, 1, 1, dtype),
            workloads.search("knn", 1, 1, 1, dtype, references=1),
            workloads.search("lid", 1, 1, 2, dtype, references=999),
            workloads.search_backward("lid", 1, 1, 1, dtype),
        ]
    for call in calls:
        call()


def main(arch, *names):
    if arch == "90" and not stub_driver.has_real_driver():
        compiled = stub_driver.check_launches(stub_driver.install())
    else:
        compiled = compile_instead_of_launching(int(arch))
    for name in names or WORKLOADS:
        compiled.clear()
        tiles = sorted(tiles_used(prepare(name, "meta")))
        kernels = {kernel.hash: kernel for kernel in compiled}
        if not names and name != "noise":  # which has no batch
            # A search has two paths, and a small set of points takes the other one.
            least = WORKLOADS[name][1] if name.startswith(("knn", "lid")) else 0
            for batch in OTHER_BATCHES:
                prepare(name, "meta", least + batch)()
        recompiled = {kernel.name for kernel in compiled if kernel.hash not in kernels}
        for kernel in kernels.values():
            row = {"workload": name, **resources(kernel), "recompiled": kernel.name in recompiled}
            print(json.dumps(row | {"tiles": tiles}), flush=True)
    if not names:
        compile_smallest()


if __name__ == "__main__":
    main(*sys.argv[1:])
