"""`ndsgd tune`: picks C, σ, G and the learning rate by accuracy on held-out noisy labels.

Wherever the true label is the commonest one, the classifier that agrees best with unseen noisy
labels is also the best on clean ones (Chen et al., AAAI 2021).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ndsgd_kernels.train import Diverged, InputError, run_folder
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.dataset import Dataset
from ndsgd_kernels.train.launch import World
from ndsgd_kernels.train.noise import prepare
from ndsgd_kernels.train.run import train_prepared


def default_candidates(config: Config) -> dict[str, list[Any]]:
    """Values on either side of the run's own, for the settings that its method reads."""
    lr, group = config.base_lr, config.batch_size
    shared: dict[str, list[Any]] = {
        "lr": [float(f"{lr * factor:.3g}") for factor in (0.3, 3)],
        "batch_size": [max(group // 2, 4), group * 2],
    }
    if config.method != "ndsgd":
        return shared
    noise = (
        {"sigma": [0.003, 0.01, 0.03]} if config.anneal is None else {"anneal": [0.01, 0.3, 1.0]}
    )
    return {"max_grad_norm": [0.3, 1.0, 3.0, 10.0], **noise, **shared}


def tune(
    config: Config,
    data: Dataset,
    out: Path,
    candidates: Mapping[str, Sequence[Any]],
    overwrite: bool = False,
) -> dict[str, Any]:
    """Try each setting's candidates in turn, keeping the best so far; return the chosen values."""
    for name, values in candidates.items():
        for value in values:
            replace(config, **{name: value})  # Refuses a bad value before the first run.
    data, matrix = prepare(data, config)
    fitted, held_out = replace(data.train, clean=None).hold_out()
    data = replace(data, train=fitted, test=held_out, test_is_held_out=True)
    scores: dict[Config, float] = {}

    def values_of(trial: Config) -> dict[str, Any]:
        return {name: v for name in candidates if (v := getattr(trial, name)) is not None}

    def score(trial: Config) -> float:
        if trial not in scores:
            folder = out / "-".join(f"{name}{value:g}" for name, value in values_of(trial).items())
            try:
                summary = train_prepared(trial, data, matrix, folder, True, overwrite)
                scores[trial] = summary["final_test_accuracy"]
            except Diverged:
                scores[trial] = 0.0
        return scores[trial]

    best = replace(config, lr=config.base_lr)
    for name, values in candidates.items():
        best = max([best, *(replace(best, **{name: value}) for value in values)], key=score)
    if score(best) == 0:
        raise InputError("no trial predicted any held-out label")
    trials = [{**values_of(trial), "held_out_accuracy": value} for trial, value in scores.items()]
    chosen = {"chosen": values_of(best), "held_out_accuracy": scores[best], "trials": trials}
    World.current().on_first(lambda: run_folder.write(out / "tuned.json", chosen))
    return values_of(best)
