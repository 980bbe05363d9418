"""`make gpu-check`: build, test, sanitize and benchmark with the Python that is here, offline.

Every stage runs whatever became of the others, and all of them go into one report.
"""

import argparse
import contextlib
import importlib.util
import os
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
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
REAL_SIZES = "tests/backends/gpu/test_on_gpu.py"
SMALL_CASES = [
    f"tests/backends/gpu/test_{name}.py" for name in ("clipping", "search", "cuda_extension")
]


class Stage(NamedTuple):
    name: str
    deadline: int  # seconds from the start, so that a quick stage leaves its time to the next
    command: list[str]
    environment: dict[str, str]


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float
    output: str


def stages():
    workers = min(12, os.cpu_count() or 1)
    parallel = [*PYTEST, "-n", str(workers)] if importlib.util.find_spec("xdist") else PYTEST
    one_thread = {"OMP_NUM_THREADS": "1"}
    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    info = "from ndsgd_kernels.backends.info import describe; print(describe())"
    tests = ["-k", "(triton or gpu) and not compilation", f"--ignore={REAL_SIZES}"]
    yield Stage("build", 60, build, {"NDSGD_BUILD_TARGETS": "baseline,cuda"})
    yield Stage("backends", 75, [sys.executable, "-c", info], {})
    yield Stage("tests", 190, [*parallel, *tests], one_thread)
    yield Stage("real sizes, repeats, streams, graphs", 250, [*parallel, REAL_SIZES], one_thread)
    for tool, deadline in (("memcheck", 295), ("racecheck", 335)):
        sanitizer = [
            "compute-sanitizer",
            f"--tool={tool}",
            "--error-exitcode=1",
            "--target-processes=all",
        ]
        # Our Triton kernels start with an underscore and a small letter; torch's with _Z.
        sanitizer += [
            "--kernel-name",
            "regex=^_[a-z].*|.*add_noise_kernel.*",
            "--report-api-errors=no",
        ]
        command = [*sanitizer, *parallel, *SMALL_CASES, "-k", "not nvcc"]
        # Without torch's cache, each tensor has bounds of its own.
        yield Stage(tool, deadline, command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", **one_thread})
    benchmarks = [*PYTEST, "-rs", "--benchmark-quiet"]
    yield Stage("kernel benchmarks", 385, [*benchmarks, "bench/gpu/test_kernels.py"], {})
    yield Stage("model benchmarks", 465, [*benchmarks, "bench/gpu/test_models.py"], {})


def run(stage, seconds):
    if not shutil.which(stage.command[0]):
        return Outcome(stage.name, f"not run: {stage.command[0]} is missing", 0, "")
    start, environment = time.monotonic(), os.environ | stage.environment
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
        )
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return Outcome(stage.name, status, time.monotonic() - start, log.read())


def render(title, outcomes):
    lines = [f"# {title}", "", "| Stage | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.name} | {each.status} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        lines += ["", f"## {each.name}: {each.status}", "", "````", each.output.strip(), "````"]
    return "\n".join(lines) + "\n"


def check(title, stages, report):
    """Run the stages, rewriting the report after each. Return whether all passed."""
    report.parent.mkdir(parents=True, exist_ok=True)
    start, outcomes = time.monotonic(), []
    for stage in stages:
        outcomes.append(outcome := run(stage, start + stage.deadline - time.monotonic()))
        print(f"{outcome.name}: {outcome.status} ({outcome.seconds:.0f} s)", flush=True)
        report.write_text(render(title, outcomes))
    print(f"Report: {report}")
    return all(outcome.status == "passed" for outcome in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    report = parser.parse_args().report
    import torch

    if torch.cuda.is_available():
        title = f"GPU check on {torch.cuda.get_device_name()}"
    elif os.environ.get("NDSGD_DRY_RUN") == "1":
        title = "Dry run of the GPU check, with no GPU: it proves nothing about one"
    else:
        sys.exit("torch finds no GPU. NDSGD_DRY_RUN=1 tries the stages on the CPU.")
    sys.exit(not check(title, stages(), report))


if __name__ == "__main__":
    main()
