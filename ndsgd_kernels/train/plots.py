"""The pictures of a run. They use no window system, and show names exactly as they are spelled."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import nn

from ndsgd_kernels.train.batches import outputs
from ndsgd_kernels.train.config import METHODS
from ndsgd_kernels.train.data import Source
from ndsgd_kernels.train.data.samples import printable
from ndsgd_kernels.train.dataset import Dataset
from ndsgd_kernels.train.files import atomic
from ndsgd_kernels.train.review.findings import Findings
from ndsgd_kernels.train.review.previews import Previews

Summaries = Mapping[str, Sequence[Mapping[str, Any]]]

PANELS = {
    "test_accuracy": "{} accuracy",
    "train_accuracy": "Accuracy on the labels trained on",
    "lid": "LID of the penultimate layer",
    "lor": "LoR",
    "csr": "Critical sample ratio",
}
SHEET_COLUMNS, SHEET_ROWS = 10, 5
TSNE_SAMPLES = 1000


def curves(path: Path, runs: Summaries) -> None:
    """Each method's figures by epoch: the mean and range over its seeds, and a dot at its turn."""
    histories = [summary["history"] for summaries in runs.values() for summary in summaries]
    panels = [name for name in PANELS if all(name in history[0] for history in histories)]
    figure = Figure(figsize=(4 * len(panels), 3.4), layout="constrained")
    for name, axes in zip(panels, figure.subplots(1, len(panels)), strict=True):
        for method, summaries in runs.items():
            values = np.array([[row[name] for row in s["history"]] for s in summaries], dtype=float)
            epochs = np.arange(1, values.shape[1] + 1)
            turns = [s["turning_point"] - 1 for s in summaries if s.get("turning_point")]
            axes.plot(
                epochs, values.mean(0), "o-", markevery=turns, color=_colour(method), label=method
            )
            axes.fill_between(
                epochs, values.min(0), values.max(0), color=_colour(method), alpha=0.15, lw=0
            )
        axes.set(title=PANELS[name].format(_scored_split(runs)), xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if name not in ("lid", "lor"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    turned = any(s.get("turning_point") for summaries in runs.values() for s in summaries)
    figure.axes[0].legend(title="dot: turning point" if turned else None, markerscale=0)
    _save(figure, path)


def by_noise(path: Path, runs: Mapping[float, Summaries]) -> None:
    """Each method's last test accuracy against the noise rate; cross-entropy's best one dashed."""
    figure = Figure(figsize=(5.5, 4), layout="constrained")
    axes, rates = figure.subplots(), sorted(runs)
    lines = [(method, "final", "o-", method) for method in runs[rates[0]]]
    if "ce" in runs[rates[0]]:
        lines.append(("ce", "best", "o--", "ce, best epoch"))
    for method, epoch, style, label in lines:
        values = np.array([[s[f"{epoch}_test_accuracy"] for s in runs[r][method]] for r in rates])
        axes.plot(rates, values.mean(1), style, color=_colour(method), label=label)
        axes.vlines(rates, values.min(1), values.max(1), color=_colour(method))
    axes.set(
        xlabel="Corrupted labels", ylabel=f"{_scored_split(runs[rates[0]])} accuracy", xticks=rates
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend()
    _save(figure, path)


def contact_sheet(path: Path, findings: Findings, source: Source) -> None:
    """The most doubtful images, each under its given and its suggested label."""
    index, previews = findings.ranking()[: SHEET_COLUMNS * SHEET_ROWS], Previews(source)
    rows, pitch = math.ceil(len(index) / SHEET_COLUMNS), 1.5
    figure = Figure(figsize=(1.3 * SHEET_COLUMNS, 1.3 * (pitch * rows + 0.3)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    axes.text(SHEET_COLUMNS / 2, -0.1, "Labels to check: given → suggested", ha="center", size=12)
    for place, sample in enumerate(index.tolist()):
        left, top = place % SHEET_COLUMNS + 0.05, place // SHEET_COLUMNS * pitch + 0.4
        row = findings.rows[sample]
        axes.imshow(
            np.asarray(previews.image(row)),
            extent=(left, left + 0.9, top + 0.9, top),
            aspect="auto",
        )
        given, suggested = (
            _short(source.classes[n[sample]]) for n in (findings.labels, findings.suggested)
        )
        style: dict[str, Any] = {"ha": "center", "parse_math": False}
        axes.text(left + 0.45, top - 0.05, f"{given}\n→ {suggested}", size=9, **style)
        name = _short(Path(str(source.samples.ids[row])).name)
        axes.text(left + 0.45, top + 1.01, name, size=7, color="grey", **style)
    axes.set(xlim=(0, SHEET_COLUMNS), ylim=(pitch * rows, -0.3))
    _save(figure, path)


def tsne(path: Path, model: nn.Sequential, findings: Findings, data: Dataset) -> None:
    """The features of the samples given the two commonest labels, with the wrong labels crossed."""
    from sklearn.manifold import TSNE

    train = data.train
    pair = train.y.bincount(minlength=2).topk(2).indices
    members = torch.isin(train.y, pair).nonzero()[:, 0]
    members = members[:: math.ceil(len(members) / TSNE_SAMPLES)]
    features = outputs(model[:-1], train.x[members])
    points = TSNE(perplexity=min(30, len(members) / 3), random_state=0).fit_transform(
        features.numpy()
    )
    suggested = torch.from_numpy(findings.suggested[: len(train)])
    believed = suggested if train.clean is None else train.clean
    wrong = (believed != train.y)[members]
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    for colour, number in zip(("C0", "C1"), pair.tolist(), strict=True):
        given, name = train.y[members] == number, _short(data.classes[number])
        doubt = "suspect" if train.clean is None else "wrong"
        for mask, marker, label in ((~wrong, "o", name), (wrong, "x", f"{name}, {doubt}")):
            x, y = points[(given & mask).numpy()].T
            axes.scatter(x, y, s=14, c=colour, marker=marker, label=f"labelled {label}")
    axes.set(title="t-SNE of the penultimate layer", xticks=[], yticks=[])
    for text in axes.legend().get_texts():
        text.set_parse_math(False)
    _save(figure, path)


def scored_split(summary: Mapping[str, Any]) -> str:
    return "Held-out" if summary["test_is_held_out"] else "Test"


def _scored_split(runs: Summaries) -> str:
    return scored_split(next(iter(runs.values()))[0])


def _colour(method: str) -> str:
    return f"C{METHODS.index(method)}"


def _short(name: str) -> str:
    return printable(name if len(name) <= 16 else name[:15] + "…")


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as file:
        figure.savefig(file, format="png", dpi=100)
