"""A user's labelled samples with their classes and splits, and the account of them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data.labels import UNLABELLED, number_labels, refuse_measurements
from ndsgd_kernels.train.data.samples import Labelled, Notes, Samples, printable, some
from ndsgd_kernels.train.data.splits import (
    DROPPED,
    HELD_OUT,
    SPLITS,
    held_out_count,
    hold_out,
    shuffled,
)

LEAST_SAMPLES = 6
LISTED_CLASSES = 30


@dataclass(frozen=True)
class Source:
    """Arrays have one entry for each sample; labels are numbers of `classes`."""

    path: Path
    samples: Samples
    classes: list[str]
    written: np.ndarray  # the labels in the user's files
    labels: np.ndarray  # the same after --fixes
    checked: np.ndarray  # whether a person has decided on the sample
    splits: np.ndarray
    clean: np.ndarray | None  # the true labels where known; used for reports alone
    notes: Notes
    stale_fixes: list[dict[str, str]] = field(default_factory=list)  # which match no sample

    def rows(self, *splits: str) -> np.ndarray:
        return np.flatnonzero(np.logical_or.reduce([self.splits == split for split in splits]))

    @property
    def split_names(self) -> list[str]:
        present = set(self.splits)
        return [split for split in (*SPLITS, HELD_OUT, DROPPED) if split in present]

    def describe(self) -> str:
        """The classes, counts and splits that were read, and what was skipped."""
        splits = self.split_names
        counts = np.stack(
            [np.bincount(self.labels[self.rows(s)], minlength=len(self.classes)) for s in splits], 1
        )
        names, listed = [printable(name)[:40] for name in self.classes], counts.tolist()
        if len(names) > LISTED_CLASSES:
            order = (-counts.sum(1)).argsort(kind="stable")
            few, rest = [*order[:10], *order[-10:]], order[10:-10]
            names, listed = [names[n] for n in few], counts[few].tolist()
            names.insert(10, f"{len(rest):,} others")
            listed.insert(10, counts[rest].sum(0).tolist())
        rows = [*zip(names, listed, strict=True), ("all", counts.sum(0).tolist())]
        width = max(len("class"), *map(len, names))
        return "\n".join(
            [
                f"Read {len(self.samples):,} samples in {len(self.classes):,} classes from "
                + printable(str(self.path)),
                f"  {'class':{width}}" + "".join(f"{split:>12}" for split in splits),
                *(f"  {name:{width}}" + "".join(f"{n:12,}" for n in row) for name, row in rows),
                *map(printable, self.notes.lines()),
            ]
        )


def assemble(
    path: Path, read: Labelled, config: Config, notes: Notes, scored: bool = True
) -> Source:
    """Number the classes and check the splits. If a model will be `scored`, it needs a split."""
    count = len(read.labels)
    everything = read.labels if read.clean is None else np.concatenate([read.labels, read.clean])
    numbers, classes = number_labels(everything, config, notes)
    kept = numbers[:count] >= 0
    notes.skip(UNLABELLED, read.samples.ids[~kept])
    samples, labels, splits = read.samples.take(kept), numbers[:count][kept], read.splits[kept]
    if not (config.exact_labels or read.names):
        refuse_measurements(classes, np.bincount(labels, minlength=len(classes)))
    names = _names(classes, read)
    _check_splits(path, labels, splits, names, notes)
    if scored and (splits == "train").all():
        if config.began_under == 1:
            splits[shuffled(len(splits), seed=0)[: held_out_count(len(splits))].numpy()] = HELD_OUT
        else:
            splits[hold_out(samples.digests, labels)] = HELD_OUT
    clean = None if read.clean is None else numbers[count:][kept]
    return Source(
        path, samples, names, labels, labels, np.zeros(len(labels), bool), splits, clean, notes
    )


def _names(classes: list[Any], read: Labelled) -> list[str]:
    """The labels as text, or the names that they stand for."""
    if read.names and classes and isinstance(classes[0], int):
        if len(read.names) == len(classes):
            return list(read.names)
        if classes[0] == 0 and classes[-1] < len(read.names):
            return [read.names[number] for number in classes]
    return [str(label) for label in classes]


def _check_splits(
    path: Path, labels: np.ndarray, splits: np.ndarray, names: list[str], notes: Notes
) -> None:
    given = labels[splits == "train"]
    if len(given) < LEAST_SAMPLES:
        raise notes.error(
            f"{path} has {len(given)} training samples; at least {LEAST_SAMPLES} are needed"
        )
    trained = set(given.tolist())
    if len(trained) < 2:
        raise notes.error(
            f"{path} has only one class to train on, {names[given[0]]!r}; two are needed"
        )
    if len(trained) > 0.9 * len(given):
        raise notes.error(
            f"{path} has {len(trained):,} classes in {len(given):,} samples: labels must repeat"
        )
    for split in SPLITS[1:]:
        tested = set(labels[splits == split].tolist())
        if untrained := [repr(names[number]) for number in sorted(tested - trained)]:
            lacking = f"{split} split has classes that the training split lacks: {some(untrained)}"
            if not trained & tested:
                raise notes.error(f"{path}: the {lacking}")
            notes.remarks.append(f"The {lacking}")
