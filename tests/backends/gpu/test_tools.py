"""The tools that stand in for a GPU, and those that will run on one."""

import sys

import pytest
import torch

from tests.backends.gpu.check import GRACE, ROOT, Stage, check, stages

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="tests the interpreter")


def python(name, deadline, code, **options):
    return Stage(name, deadline, [sys.executable, "-c", code], {"WORD": "hello"}, **options)


HANGS = python("hangs", 0, "import time; time.sleep(60)")
FAILS = python("fails", 60, "raise SystemExit('broken')")
ABSENT = python("absent", 60, "", modules=("no_such_module",), program="no-such-program")
WORKS = python("works", 60, "import os; print(os.environ['WORD'])")


def test_the_check_goes_on_past_failures_and_reports_them_all(tmp_path):
    assert check("Title", [HANGS, FAILS, ABSENT, WORKS], tmp_path / "report.md") == 1
    report = (tmp_path / "report.md").read_text()
    for expected in ("hangs | out of time", "fails | failed", "broken", "module, no-such-program"):
        assert expected in report
    assert "## works: passed\n\n````\nhello" in report


@pytest.mark.parametrize("stage", [HANGS, ABSENT], ids=lambda stage: stage.name)
def test_a_stage_that_did_not_finish_counts_only_if_it_is_essential(tmp_path, stage):
    assert check("Title", [stage, WORKS], tmp_path / "report.md") == 0
    assert check("Title", [stage._replace(essential=True), WORKS], tmp_path / "report.md") == 2


def test_the_check_ends_within_ten_minutes_and_its_files_exist():
    assert max(stage.deadline for stage in stages()) + GRACE < 10 * 60
    files = {word for stage in stages() for word in stage.command if word.endswith(".py")}
    assert all((ROOT / name).exists() for name in files)


@triton.jit
def _reverse(x, BARRIER: tl.constexpr, SHIFT: tl.constexpr):
    lane = tl.arange(0, 4)
    tl.store(x + lane + SHIFT, lane)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + 4 + lane, tl.load(x + 3 - lane))


@interpreted
@pytest.mark.parametrize(
    ("programs", "barrier", "shift", "fault"),
    [(1, True, 5, "out of bounds"), (1, False, 0, "threads race"), (2, True, 0, "programs race")],
)
def test_the_sanitizer_finds_planted_faults(gpu, programs, barrier, shift, fault):
    x = torch.zeros(8, dtype=torch.int32)
    _reverse[1,](x, True, 0)
    with pytest.raises((AssertionError, triton.TritonError), match=fault):
        _reverse[programs,](x, barrier, shift)


@triton.jit
def _square(x, PRECISION: tl.constexpr):
    x += tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    matrix = tl.load(x)
    tl.store(x, tl.dot(matrix, matrix, input_precision=PRECISION))


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("tf32", 1e-4, 3e-3), ("tf32x3", 0, 2e-6)]
)
def test_products_round_their_operands_as_tensor_cores_do(gpu, precision, least, most):
    x = torch.rand(16, 16, device=gpu)
    exact = x.double() @ x.double()
    _square[1,](x, precision)
    assert least <= (x / exact - 1).abs().max() < most
