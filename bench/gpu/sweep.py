"""`make gpu-sweep [TILES="gram filter.wide"]`: times the neighbours of each tile in tiles.py.

A neighbour halves or doubles one block size or the warps, or adds or drops a pipeline stage. Copy a
winner into tiles.py, sweep again, and let tests/backends/gpu/test_compilation.py vet the result.
"""

import os
import statistics
import sys
from collections import defaultdict
from unittest import mock

import torch
import triton.testing

from tests.backends.gpu.workloads import TILES, WORKLOADS, prepare, tiles_used


def neighbours(tile):
    for key, value in tile.items():
        if key != "maxnreg":
            others = (value - 1, value + 1) if key == "num_stages" else (value // 2, value * 2)
            yield from ({key: other} for other in others if other)


def milliseconds(call):
    """In a CUDA graph, which leaves the host's time out."""
    return triton.testing.do_bench_cudagraph(call, rep=10, return_mode="median")


def sweep(name, calls, measure=milliseconds):
    """(speed-up, change) for each neighbour that runs, best first, and the failures."""
    usual = [measure(call) for call in calls]
    speeds, failures = [], []
    for change in neighbours(TILES[name]):
        try:
            with mock.patch.dict(TILES[name], change):
                ratios = [time / measure(call) for time, call in zip(usual, calls, strict=True)]
        except (triton.TritonError, RuntimeError) as error:
            failures.append((change, type(error).__name__))
        else:
            speeds.append((statistics.geometric_mean(ratios), change))
    return sorted(speeds, key=lambda speed: -speed[0]), failures


def main(*prefixes):
    if not torch.cuda.is_available():
        sys.exit("The sweep needs a GPU.")
    os.environ["NDSGD_AUTOTUNE"] = "0"  # or a workload could move to another tile
    users = defaultdict(list)
    for workload in WORKLOADS:
        for name in tiles_used(prepare(workload, "cuda")):
            users[name].append(workload)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    for name in TILES:
        if name.startswith(prefixes or ""):
            print(f"\n{name} {TILES[name]} on {', '.join(users[name])}", flush=True)
            speeds, failures = sweep(name, [prepare(workload, "cuda") for workload in users[name]])
            for speed, change in speeds:
                print(f"  {speed:5.2f}x {change}")
            for change, error in failures:
                print(f"  failed {change}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
