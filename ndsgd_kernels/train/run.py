"""One run from data to its folder: train or resume, then write the model and the reports."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ndsgd_kernels.train import InputError, plots, review, run_folder
from ndsgd_kernels.train.batches import outputs
from ndsgd_kernels.train.classifier import Classifier
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.dataset import Dataset
from ndsgd_kernels.train.launch import World
from ndsgd_kernels.train.noise import prepare
from ndsgd_kernels.train.progress import progress_bar
from ndsgd_kernels.train.review.findings import Findings, judge_run
from ndsgd_kernels.train.spreadsheet import write_table
from ndsgd_kernels.train.trainer import Trainer


def train(
    config: Config, data: Dataset, out: Path, *, resume: bool = False, overwrite: bool = False
) -> dict[str, Any]:
    """Train into the folder `out`, and return the summary."""
    return train_prepared(config, *prepare(data, config), out, resume, overwrite)


def train_prepared(
    config: Config, data: Dataset, matrix: Tensor | None, out: Path, resume: bool, overwrite: bool
) -> dict[str, Any]:
    """As `train`, on data that has its subset and its noise already."""
    world = World.current()
    # Built first, so that settings it refuses cannot cost an existing run.
    trainer = Trainer(config, data, matrix, world)
    with ExitStack() as stack:
        world.on_first(lambda: stack.enter_context(run_folder.locked(out)))
        world.on_first(lambda: run_folder.claim(out, config, resume, overwrite))
        for number in range(1, config.lgd_rounds):
            labels = _relabel(trainer, data, out / f"round-{number}")
            next_round = replace(config, seed=config.seed_for("round", number))
            trainer = Trainer(next_round, data, matrix, world, relabelled=labels)
        return _finish(trainer, data, out)


def _relabel(trainer: Trainer, data: Dataset, out: Path) -> Tensor:
    config = replace(trainer.config, fixes=None)
    trainer.world.on_first(lambda: run_folder.claim(out, config, True, False))
    _finish(trainer, data, out)
    return trainer.world.on_first(lambda: Classifier.load(out).logits(data.train.x).argmax(1))


def _finish(trainer: Trainer, data: Dataset, out: Path) -> dict[str, Any]:
    world, epochs, fingerprint = trainer.world, trainer.config.epochs, data.fingerprint()
    if summary := world.on_first(lambda: _read_back(out / "summary.json", fingerprint)):
        return summary
    if checkpoint := world.on_first(lambda: _read_back(out / "checkpoint.pt", fingerprint)):
        trainer.load_state_dict(checkpoint)

    def save() -> None:
        run_folder.write(out / "checkpoint.pt", {"data": fingerprint, **trainer.state_dict()})
        write_table(out / "metrics.csv", trainer.history)

    done, split = len(trainer.history), "held-out" if data.test_is_held_out else "test"
    progress = progress_bar(
        range(done, epochs), desc=out.name, initial=done, total=epochs, unit="epoch"
    )
    for _ in progress:
        figures = trainer.run_epoch()
        world.on_first(save)
        shown = f"{split} accuracy {figures['test_accuracy']:.1%}, LID {figures['lid']:.1f}"
        progress.set_postfix_str(shown, refresh=False)
    return world.on_first(lambda: _report(trainer, data, out, fingerprint))


def _read_back(path: Path, fingerprint: int) -> dict[str, Any] | None:
    if not path.exists():
        return None
    content = run_folder.read(path)
    if content.get("data") != fingerprint:
        raise InputError(f"{path} comes from other data than --data holds now")
    return content


def _report(trainer: Trainer, data: Dataset, out: Path, fingerprint: int) -> dict[str, Any]:
    model, history, figures = trainer.model, trainer.history, trainer.findings()
    shape = list(data.train.x.shape[1:])
    Classifier(model, trainer.model_name, shape, data.classes, data.encoding).save(out)
    findings = judge_run(data, model, trainer.audit, figures.get("estimated_noise_rate"))
    best = max(history, key=lambda row: row["test_accuracy"])
    summary = {
        "final_test_accuracy": history[-1]["test_accuracy"],
        "best_test_accuracy": best["test_accuracy"],
        "best_epoch": best["epoch"],
        "test_is_held_out": data.test_is_held_out,
        **figures,
        **findings.figures(data.train),
        **_unflagged_accuracy(model, findings, data),
        "seconds": sum(row["seconds"] for row in history),
        "data": fingerprint,
        # JSON has no NaN, which is the LID of a layer that has died.
        "history": [{k: None if math.isnan(v) else v for k, v in row.items()} for row in history],
    }
    write_table(out / "metrics.csv", history)
    review.write(out, findings, data.source)
    plots.curves(out / "curves.png", {trainer.config.method: [summary]})
    if any(column.medium == "images" for column in data.source.samples.columns):
        plots.contact_sheet(out / "suspects.png", findings, data.source)
    if trainer.config.tsne:
        plots.tsne(out / "tsne.png", model, findings, data)
    run_folder.write(out / "summary.json", summary)
    (out / "checkpoint.pt").unlink()
    return summary


def _unflagged_accuracy(model: nn.Module, findings: Findings, data: Dataset) -> dict[str, float]:
    """Held-out labels are as wrong as the rest, so the plain accuracy says little on its own."""
    flagged = findings.wrong[len(data.train) :][: len(data.test)]
    if not data.test_is_held_out or flagged.all() or not flagged.any():
        return {}
    hits = (outputs(model, data.test.x).argmax(1) == data.test.y).numpy()
    return {"unflagged_accuracy": float(hits[~flagged].mean())}
