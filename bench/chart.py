"""Draws the README's chart. Usage: python -m bench.chart RESULTS.json... docs/speed.png

The results are those that `pytest bench --benchmark-json` writes.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

OURS, PEER = "#1f6fb2", "#b9bec5"
BEHIND_LABELS = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


def rows_of(results, table):
    infos = (each["extra_info"] for each in results)
    return {info["case"]: info["seconds"] for info in infos if info.get("table") == table}


def draw_bars(axes, title, cases, series):
    height = 0.8 / len(series)
    for index, (label, colour, values) in enumerate(series):
        places = np.arange(len(cases)) + (index - (len(series) - 1) / 2) * height
        bars = axes.barh(places, values, height, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize=8, bbox=BEHIND_LABELS)
        for place in places[np.isnan(values)]:
            axes.text(0.05, place, "fails", fontsize=8, va="center")
    axes.set_yticks(range(len(cases)), cases, fontsize=9)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title(title, fontsize=10, loc="left")
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def best(seconds, but=("ours", "plain")):
    return min((time for name, time in seconds.items() if name not in but), default=np.nan)


def main(*paths):
    results = [each for p in paths[:-1] for each in json.loads(Path(p).read_bytes())["benchmarks"]]
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    steps = rows_of(results, "clipped step")
    series = [
        ("ndsgd_kernels", OURS, [row["ours"] / row["plain"] for row in steps.values()]),
        ("Opacus, its faster mode", PEER, [best(row) / row["plain"] for row in steps.values()]),
    ]
    draw_bars(left, "Clipped, noised step over a plain step (lower is better)", steps, series)
    figure.legend(loc="outside lower left", ncols=2, frameon=False)
    searches = rows_of(results, "knn, self-search")
    series = [(None, OURS, [best(row) / row["ours"] for row in searches.values()])]
    title = "Exact self-search: speed-up on the fastest peer"
    draw_bars(right, title, searches, series)
    figure.savefig(paths[-1], dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
