"""`make gpu-check`: build, test, sanitize and benchmark with the Python that is here, offline.

Every stage runs whatever became of the others, and all of them go into one report. The stages that
matter most come first. The exit status is 1 if one failed, 2 if an essential one was cut short or
could not run, and otherwise 0.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[3]
GRACE = 5  # seconds for an interrupted stage to print what it has
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs"]
HERE = "tests/backends/gpu"
PASSED, FAILED, OUT_OF_TIME = "passed", "failed", "out of time"


class Stage(NamedTuple):
    name: str
    deadline: int  # seconds from the start, so that a quick stage leaves its time to the next
    command: list[str]
    environment: dict[str, str]
    modules: tuple[str, ...] = ()  # without which it cannot run
    program: str | None = None  # likewise
    essential: bool = False


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float
    output: str


def stages():
    workers = min(12, os.cpu_count() or 1)
    parallel = [*PYTEST, "-n", str(workers)] if importlib.util.find_spec("xdist") else PYTEST
    # Timing the tiles while other workers share the GPU would leave bad choices on disk.
    shared = {"OMP_NUM_THREADS": "1", "NDSGD_AUTOTUNE": "0"}
    small = [f"{HERE}/test_{name}.py" for name in ("clipping", "search", "cuda_extension")]
    benchmark = [
        *PYTEST,
        "--benchmark-quiet",
        "bench/gpu/test_kernels.py",
        "bench/gpu/test_models.py",
    ]
    headline = "vit_b-128 or test_lid or 128-1000000-bf16 or 100000-None-128"
    timing = {"modules": ("pytest_benchmark",)}

    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    targets = {"NDSGD_BUILD_TARGETS": "cuda", "NDSGD_REQUIRE_CUDA": "1"}
    yield Stage("build the CUDA extension", 60, build, targets, ("pybind11", "setuptools"), "nvcc")
    backends = [*PYTEST, "-s", f"{HERE}/test_on_gpu.py", "-k", "best_backend"]
    yield Stage("backends", 90, backends, {}, essential=True)
    first = [*parallel, f"{HERE}/test_on_gpu.py", f"{HERE}/test_zoo.py", "-k", "not autocast"]
    yield Stage(
        "real sizes, streams, graphs, the zoo in float32", 240, first, shared, essential=True
    )
    yield Stage("headline benchmarks", 290, [*benchmark, "-k", headline], {}, **timing)
    autocast = [*parallel, f"{HERE}/test_zoo.py", "-k", "autocast"]
    yield Stage("the zoo under autocast", 340, autocast, shared, essential=True)
    paths = [*small, *(f"{HERE}/test_{name}.py" for name in ("tiles", "portable", "step"))]
    yield Stage("every kernel's paths", 390, [*parallel, *paths, "-k", "not nvcc"], shared)
    contract = [*parallel, "tests/ops", "-k", "triton or portable"]
    yield Stage("the ops' contract", 440, contract, shared, ("hypothesis",))
    yield Stage("other benchmarks", 510, [*benchmark, "-k", f"not ({headline})"], {}, **timing)
    for tool, deadline in (("memcheck", 545), ("racecheck", 580)):
        sanitizer = [
            *(
                "compute-sanitizer",
                f"--tool={tool}",
                "--error-exitcode=1",
                "--target-processes=all",
            ),
            # Our Triton kernels start with an underscore and a small letter; torch's with _Z.
            *("--kernel-name", "regex=^_[a-z].*|.*add_noise_kernel.*", "--report-api-errors=no"),
        ]
        command = [*sanitizer, *parallel, *small, "-k", "not nvcc"]
        # Without torch's cache, each tensor has bounds of its own.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", **shared}
        yield Stage(tool, deadline, command, uncached, program="compute-sanitizer")


def run(stage, seconds):
    missing = [module for module in stage.modules if not importlib.util.find_spec(module)]
    if stage.program and not shutil.which(stage.program):
        missing.append(stage.program)
    if missing:
        return Outcome(stage.name, f"not run without {', '.join(missing)}", 0, "")
    start, environment = time.monotonic(), os.environ | stage.environment
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
        )
        try:
            status = FAILED if process.wait(seconds) else PASSED
        except subprocess.TimeoutExpired:
            status = OUT_OF_TIME
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    if status == OUT_OF_TIME and re.search(
        r"^FAILED |^========= (Invalid|Error)", output, re.MULTILINE
    ):
        status = FAILED  # before it was cut short
    return Outcome(stage.name, status, time.monotonic() - start, output)


def render(title, outcomes):
    lines = [f"# {title}", "", "| Stage | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.name} | {each.status} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        lines += ["", f"## {each.name}: {each.status}", "", "````", each.output.strip(), "````"]
    return "\n".join(lines) + "\n"


def check(title, stages, report):
    """Run the stages, rewriting the report after each. Return the exit status."""
    report.parent.mkdir(parents=True, exist_ok=True)
    start, outcomes, unproven = time.monotonic(), [], False
    for stage in stages:
        outcomes.append(outcome := run(stage, start + stage.deadline - time.monotonic()))
        unproven |= stage.essential and outcome.status != PASSED
        print(f"{outcome.name}: {outcome.status} ({outcome.seconds:.0f} s)", flush=True)
        report.write_text(render(title, outcomes))
    print(f"Report: {report}")
    return 1 if any(outcome.status == FAILED for outcome in outcomes) else 2 * unproven


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    report = parser.parse_args().report
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    os.environ["PATH"] += f"{os.pathsep}{toolkit}"
    import torch

    if torch.cuda.is_available():
        title = f"GPU check on {torch.cuda.get_device_name()}"
    elif os.environ.get("NDSGD_DRY_RUN") == "1":
        title = "Dry run of the GPU check, with no GPU: it proves nothing about one"
    else:
        sys.exit("torch finds no GPU. NDSGD_DRY_RUN=1 tries the stages on the CPU.")
    sys.exit(check(title, stages(), report))


if __name__ == "__main__":
    main()
