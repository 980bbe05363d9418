"""The sweep's own logic, with a made-up clock."""

import pytest
import triton

from bench.gpu import sweep
from ndsgd_kernels.backends.triton.tiles import TILES


def test_the_sweep_ranks_neighbours_and_restores_the_tile():
    tile = TILES["row_products"]
    usual = dict(tile)

    def measure(call):
        if tile["num_warps"] > usual["num_warps"]:
            raise triton.OutOfResources(2, 1, "threads")
        return 1 / tile["ROWS"]

    speeds, failures = sweep.sweep("row_products", [None], measure)
    assert speeds[0] == (pytest.approx(2), {"ROWS": 2 * usual["ROWS"]})
    assert failures == [({"num_warps": 2 * usual["num_warps"]}, "OutOfResources")]
    assert tile == usual
