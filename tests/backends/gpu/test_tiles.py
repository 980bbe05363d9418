"""The shipped tiles give the right numbers, and the choice among them is timed and remembered."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
from ndsgd_kernels.backends.triton import gram, products, tuning, weighted_sum  # noqa: E402
from ndsgd_kernels.backends.triton.layer import Shape  # noqa: E402
from ndsgd_kernels.backends.triton.tiles import TILES  # noqa: E402
from tests.backends.gpu import workloads as w  # noqa: E402
from tests.backends.gpu.compare import assert_agree  # noqa: E402
from tests.backends.gpu.interpreter import SHIPPED_TILES  # noqa: E402
from tests.backends.gpu.workloads import BF16, F16, F32, F64  # noqa: E402

GPU = torch.device("cuda", 0)
conv_grads = partial(w.conv, "sample_grads")

# The tiles that a call must use, and the call: just past one whole tile along each axis.
CASES = {
    "squares.wide norms sum.wide": (w.clip, 5, [8200], F32),
    "squares.narrow sum.narrow": (w.clip, 65, [260], F32),
    "noise": (w.noise, [1100], F32),
    "row_products": (w.linear, 5, 1, 1030, 8, F32),
    "gram.16 copy": (w.linear, 1, 150, 72, 67, BF16),
    "gram.16.small": (w.linear, 1, 133, 72, 8, F16),
    "gram.32": (w.linear, 1, 70, 20, 20, F32),
    "gram.64": (w.linear, 1, 60, 18, 18, F64),
    "products.16": (w.linear, 1, 70, 136, 136, BF16),
    "products.16.small": (w.linear, 1, 70, 72, 72, F16),
    "products.32": (w.linear, 1, 20, 68, 68, F32),
    "products.64": (w.linear, 1, 20, 34, 34, F64),
    "products.unaligned": (conv_grads, 1, 9, 65, 5, F32),
    "products.depthwise": (partial(conv_grads, kernel=5, groups=33), 1, 33, 33, 3, F32),
    "outer.16": (w.outer, 2, 70, 136, 136, F16),
    "outer.16.small": (w.outer, 2, 70, 72, 72, BF16),
    "outer.32": (w.outer, 2, 20, 68, 68, F32),
    "outer.64": (w.outer, 2, 10, 34, 34, F64),
    "affine.channels_last": (w.layer_norm, 1, 130, 33, F32),
    "affine.channels_first": (w.group_norm, 1, 260, 9, F32),
    "embedding": (w.embedding, 1, 33, 65, F32),
    "pack filter.narrow threshold select.32": (w.search, "lid", 5, 65, 3, F32, 300),
    "filter.wide select.64": (w.search, "knn", 5, 130, 3, F64, 300),
    "search_backward": (w.search_backward, "lid", 17, 65, 3, F32),
}


@pytest.mark.parametrize("case", CASES)
def test_shipped_sizes_match_the_reference(gpu, monkeypatch, case):
    names, (build, *arguments) = case.split(), CASES[case]
    monkeypatch.setattr(products, "rival_tiles", lambda *_: (names[:1], 0))
    monkeypatch.setattr(weighted_sum, "WIDE", 8192)
    monkeypatch.setattr(tuning, "LEAST_WORK", 0)
    monkeypatch.setattr(tuning, "choose", lambda rivals, *_: names[0])
    call, got = w.prepare_call(build, gpu, *arguments), []
    with mock.patch.dict(TILES, SHIPPED_TILES):
        assert set(names) <= w.tiles_used(lambda: got.extend(w.results(call)))
    expected = w.results(call, "reference")
    assert_agree(got, expected, None if got[0].itemsize == 2 else 1e-5)


def test_the_cases_cover_every_tile():
    assert {name for case in CASES for name in case.split()} == set(TILES)


@pytest.mark.parametrize("positions", [50, 65, 197, 257, 577, 1024])
def test_gram_tiles_fit_the_sequence(positions):
    shape = Shape(positions, 1, 768, 50257, 1, BF16)
    name = min(("gram.16", "gram.16.small"), key=partial(gram.gram_cost, shape))
    tile, squares, edges = gram._plan(shape, name)
    computed = tile["ROWS"] * (squares * tile["ROWS"] + edges * tile["EDGE"])
    # One square tile holds twice its triangle.
    assert computed / (positions * (positions + 1) / 2) < (1.7 if positions > 128 else 3.3)


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """A GPU on which the small tile is the faster one. Lists the tiles that are timed."""
    timed = []

    def do_bench(run, **_):
        timed.append(run())
        return 1.0 if timed[-1].endswith("small") else 2.0

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("NDSGD_AUTOTUNE", raising=False)
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setattr(triton.testing, "do_bench", do_bench)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return timed


def choose(problem="layer", run=str):
    return tuning.choose(["gram.16", "gram.16.small"], problem, GPU, run)


def test_the_first_run_times_the_tiles_and_later_ones_read_the_disk(clock, monkeypatch):
    assert choose() == choose() == "gram.16.small"
    tuning._chosen.clear()
    assert choose() == "gram.16.small"
    assert clock == ["gram.16", "gram.16.small"]
    choose("another layer")
    tuning._chosen.clear()
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A100")
    choose()
    assert len(clock) == 6


def test_repeatable_results_ignore_what_was_timed(clock, monkeypatch):
    choose()
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        assert choose() == "gram.16"
    monkeypatch.setenv("NDSGD_AUTOTUNE", "0")
    assert choose() == "gram.16"


def test_nothing_is_timed_or_remembered_during_a_capture(clock):
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        assert choose() == "gram.16"
    assert not clock
    assert choose() == "gram.16.small"


def test_a_tile_that_does_not_fit_is_passed_over(clock):
    def run(name):
        if name.endswith("small"):
            raise triton.OutOfResources(2, 1, "shared memory")
        return name

    assert choose(run=run) == "gram.16"
