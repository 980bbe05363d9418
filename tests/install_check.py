"""Installs the project in each way that a user can, outside the checkout, and runs the demo.

    make install-check [TORCH=2.11]

One new environment serves all the ways, since torch takes gigabytes. Only the project is replaced.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
WARNING = "slow PyTorch fallback"
PROBE = """
import sys, time
from pathlib import Path
import torch
start = time.perf_counter()
import ndsgd_kernels
seconds = time.perf_counter() - start
folder = Path(ndsgd_kernels.__file__).parent
assert folder.is_relative_to(sys.prefix), f"{folder} is not the installed package"
assert (folder / "py.typed").exists(), f"{folder} lacks py.typed"
assert (folder / "reference" / "knn.py").exists(), f"{folder} lacks the references"
assert not (folder.parent / "python_fallback").exists(), "a second name was installed"
print(f"torch {torch.__version__}, import {1000 * seconds:.0f} ms")
"""


class Environment:
    def __init__(self, folder):
        self.folder, self.programs = folder, folder / "venv" / "bin"
        venv.create(self.programs.parent, with_pip=True)

    def run(self, program, *arguments, hide_compilers=False):
        """What the program printed, on both streams."""
        hidden = ("PYTHONPATH", "CC", "CXX") if hide_compilers else ("PYTHONPATH",)
        variables = {name: value for name, value in os.environ.items() if name not in hidden}
        rest = [] if hide_compilers else [os.environ["PATH"]]
        variables["PATH"] = os.pathsep.join([str(self.programs), *rest])
        command = [str(each) for each in (self.programs / program, *arguments)]
        result = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        output = result.stdout + result.stderr
        if result.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{output}")
        return output

    def check(self, way, source, hide_compilers=False):
        self.run("pip", "uninstall", "--yes", "ndsgd_kernels")
        # pip's cache could hold a wheel from an earlier way.
        self.run(
            "pip", "install", "--no-deps", "--no-cache-dir", source, hide_compilers=hide_compilers
        )
        is_native = way == "wheel" or not hide_compilers
        backend = "cpu" if is_native else "reference"
        info = self.run("ndsgd", "info")
        if f"backend {backend}" not in info.partition("\ncuda")[0]:
            sys.exit(f"{way}: backend {backend} should serve the CPU, but:\n{info}")
        demo = self.run("ndsgd", "demo", "--out", self.folder / "runs" / way)
        if demo.count(WARNING) != int(not is_native):
            sys.exit(f"{way}: the demo warned of the fallback {demo.count(WARNING)} times:\n{demo}")
        probe = self.run("python", "-c", PROBE).strip()
        print(f"{way}: the demo ran on backend {backend}; {probe}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torch", nargs="?", help="a version such as 2.11; by default pip chooses")
    version = parser.parse_args().torch
    with tempfile.TemporaryDirectory() as name:
        environment = Environment(Path(name))
        dist = Path(name, "dist")
        environment.run("pip", "install", "auditwheel", "build", "patchelf")
        environment.run("python", "-m", "build", "--outdir", dist, CHECKOUT)
        environment.run("auditwheel", "repair", "--wheel-dir", dist, *dist.glob("*.whl"))
        (wheel,), (sdist,) = dist.glob("*manylinux*.whl"), dist.glob("*.tar.gz")
        torch = f"torch=={version}.*" if version else "torch"
        environment.run("pip", "install", "--no-compile", torch, f"{wheel}[train]")
        environment.check("wheel", wheel, hide_compilers=True)
        environment.check("sdist", sdist)
        environment.check("git", f"git+{CHECKOUT.as_uri()}")
        environment.check("no-compiler", sdist, hide_compilers=True)


if __name__ == "__main__":
    main()
