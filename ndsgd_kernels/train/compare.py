"""`ndsgd compare`: methods × noise rates × seeds, each a run folder of its own."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ndsgd_kernels.train import plots
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.dataset import Dataset
from ndsgd_kernels.train.files import atomic
from ndsgd_kernels.train.launch import World
from ndsgd_kernels.train.run import train


def compare(
    config: Config,
    data: Dataset,
    out: Path,
    methods: Sequence[str],
    noises: Sequence[float],
    seeds: Sequence[int],
    overwrite: bool = False,
) -> str:
    """Finish the runs that `out` lacks, write the table and the plots, and return the table."""
    # Every setting is checked before the first run starts.
    plan = {
        (noise, method, seed): replace(config, noise=noise, method=method, seed=seed)
        for noise in noises
        for method in methods
        for seed in seeds
    }
    runs: dict[float, dict[str, list[dict[str, Any]]]] = {}
    for (noise, method, seed), settings in plan.items():
        folder = out / f"{method}-noise{noise:g}-seed{seed}"
        summary = train(settings, data, folder, resume=True, overwrite=overwrite)
        runs.setdefault(noise, {}).setdefault(method, []).append(summary)
    return World.current().on_first(lambda: _report(runs, out))


def _report(runs: dict[float, dict[str, list[dict[str, Any]]]], out: Path) -> str:
    lines = ["| Noise | Method | Last epoch | Best epoch |", "|---|---|---|---|"]
    for noise, methods in runs.items():
        plots.curves(out / f"curves-noise{noise:g}.png", methods)
        for method, summaries in methods.items():
            last, best = (
                _spread([100 * summary[f"{epoch}_test_accuracy"] for summary in summaries])
                for epoch in ("final", "best")
            )
            lines.append(f"| {100 * noise:g}% | {method} | {last} | {best} |")
    if len(runs) > 1:
        plots.by_noise(out / "accuracy-by-noise.png", runs)
    split = plots.scored_split(summaries[0])
    title = f"{split} accuracy (%). Only the {split.lower()} labels can pick the best epoch."
    table = "\n".join([title, "", *lines])
    with atomic(out / "table.md") as file:
        file.write(f"{table}\n".encode())
    return table


def _spread(values: list[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.2f}{deviation}"
