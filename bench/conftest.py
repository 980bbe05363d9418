"""The `race` fixture times contenders in turn, and the summary prints their ratios."""

import math
import statistics
import time
from collections import defaultdict

import pytest
import torch

ROWS = defaultdict(list)


def seconds(run):
    start = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


@pytest.fixture
def race(benchmark, request):
    """Time `ours` and each peer, interleaved; return the median seconds of each by name.

    Rounds fill about `budget` seconds. A peer that is `hopeless` times slower than the best peer
    is timed once. `note` maps the medians, or another `average`, to a remark for the row.
    """

    def run(table, ours, peers, budget=2.0, hopeless=4.0, note=None, average=statistics.median):
        for contender in (ours, *peers.values()):
            contender()
        times = {name: [seconds(peer)] for name, peer in peers.items()}
        fastest = min(t[0] for t in times.values())
        close = [name for name in peers if times[name][0] < hopeless * fastest]
        per_round = seconds(ours) + sum(times[name][0] for name in close)
        times["ours"] = []

        def time_peers():
            for name in close:
                times[name].append(seconds(peers[name]))

        rounds = max(3, min(500, int(budget / per_round)))
        benchmark.pedantic(
            lambda: times["ours"].append(seconds(ours)), setup=time_peers, rounds=rounds
        )
        medians = {name: average(t) for name, t in times.items()}
        case = request.node.callspec.id if hasattr(request.node, "callspec") else request.node.name
        benchmark.extra_info.update(table=table, case=case, seconds=medians)
        ROWS[table].append((case, medians, note(medians) if note else ""))
        return medians

    return run


def pytest_terminal_summary(terminalreporter):
    for table, rows in ROWS.items():
        terminalreporter.section(f"{table}: each peer's time over ours")
        ratios = defaultdict(list)
        for case, medians, note in rows:
            row = {name: t / medians["ours"] for name, t in medians.items() if name != "ours"}
            for name, ratio in (row | {"best": min(row.values())}).items():
                ratios[name].append(ratio)
            cells = "  ".join(f"{name} {ratio:.2f}x" for name, ratio in row.items())
            terminalreporter.line(f"{case:32} {medians['ours'] * 1e3:9.3f} ms  {cells}  {note}")
        means = (f"{n} {math.prod(r) ** (1 / len(r)):.2f}x" for n, r in ratios.items())
        terminalreporter.line(f"{'geometric mean':46}{'  '.join(means)}")
