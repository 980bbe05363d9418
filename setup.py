"""Builds the CPU kernels once per instruction set. A failed build leaves the fallback in charge."""

import os
import platform
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import setup

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
TARGETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    TARGETS |= {"avx2": AVX2, "avx512": AVX512}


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
        extra_compile_args=["-O3", "-fno-wrapv", "-fno-math-errno", *TARGETS[target]],
        cxx_std=17,
        optional=True,
    )


class Build(build_ext):
    def build_extension(self, ext: Pybind11Extension) -> None:
        shared, self.build_temp = self.build_temp, os.path.join(self.build_temp, ext.name)
        try:
            super().build_extension(ext)
        finally:
            self.build_temp = shared


wanted = os.environ.get("NDSGD_BUILD_TARGETS", ",".join(TARGETS)).split(",")
with ParallelCompile("MAX_JOBS"):
    setup(
        ext_modules=[cpu_extension(target) for target in TARGETS if target in wanted],
        cmdclass={"build_ext": Build},
    )
