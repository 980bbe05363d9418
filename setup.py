"""Builds the CPU kernels once per instruction set, and the CUDA kernels where nvcc is found.

A failed build never fails the install: the next best backend serves.
"""

import os
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import setup
from setuptools.errors import CompileError
from setuptools.modified import newer_group

OPTIMIZE = os.environ.get("NDSGD_OPTIMIZE", "-O3")  # sanitizers take minutes at -O3
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
TARGETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    TARGETS |= {"avx2": AVX2, "avx512": AVX512}

CUDA_MODULE = "ndsgd_kernels.backends.cuda._native"
CUDA_BIN = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=CUDA_BIN)
# Machine code from V100 to Blackwell, as far as this nvcc has it. Later GPUs compile the PTX.
CUDA_ARCHITECTURES = ("70", "75", "80", "90", "100", "120")


def sources(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).rglob(pattern))


def cpu_extension(target: str) -> Pybind11Extension:
    # One library per target: in a shared one, the linker could keep the AVX-512 copy of an
    # inline function for all of them.
    return Pybind11Extension(
        f"ndsgd_kernels.backends.cpu._{target}",
        sources("csrc/cpu", "*.cpp"),
        depends=sources("csrc", "*.h"),
        include_dirs=["csrc"],
        define_macros=[("NK_MODULE", f"_{target}")],
        extra_compile_args=[OPTIMIZE, "-fno-wrapv", "-fno-math-errno", *TARGETS[target]],
        cxx_std=17,
        optional=True,
    )


def cuda_extension() -> Pybind11Extension:
    return Pybind11Extension(
        CUDA_MODULE,
        sources("csrc/cuda", "*.c[up]*"),
        depends=[*sources("csrc/cuda", "*.h"), "csrc/philox.h"],
        include_dirs=["csrc", sysconfig.get_path("include")],
        cxx_std=17,
        optional=os.environ.get("NDSGD_REQUIRE_CUDA") != "1",
    )


class Build(build_ext):
    def build_with_nvcc(self, ext: Pybind11Extension) -> None:
        """nvcc also links, since it knows where its static runtime is."""
        library = Path(self.get_ext_fullpath(ext.name))
        if not (self.force or newer_group(ext.sources + ext.depends, str(library))):
            return
        library.parent.mkdir(parents=True, exist_ok=True)
        try:
            known = subprocess.check_output([NVCC, "--list-gpu-code"], text=True).split()
            machines = [arch for arch in CUDA_ARCHITECTURES if f"sm_{arch}" in known]
            command = [
                *(NVCC, "-shared", "-std=c++17", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden"),
                *(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in machines),
                "-gencode=arch=compute_90,code=compute_90",
                *(f"-I{folder}" for folder in ext.include_dirs),
                *(*ext.sources, "-o", str(library)),
            ]
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(error) from error

    def build_extension(self, ext: Pybind11Extension) -> None:
        if ext.name == CUDA_MODULE:
            return self.build_with_nvcc(ext)
        shared, self.build_temp = self.build_temp, os.path.join(self.build_temp, ext.name)
        try:
            super().build_extension(ext)
        finally:
            self.build_temp = shared


wanted = os.environ.get("NDSGD_BUILD_TARGETS", ",".join([*TARGETS, "cuda"])).split(",")
extensions = [cpu_extension(target) for target in TARGETS if target in wanted]
if NVCC and "cuda" in wanted:
    extensions.append(cuda_extension())
with ParallelCompile("MAX_JOBS"):
    setup(ext_modules=extensions, cmdclass={"build_ext": Build})
