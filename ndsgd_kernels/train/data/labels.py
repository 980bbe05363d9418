"""Turns labels as people write them into class numbers."""

import unicodedata
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data.samples import Notes, some

# "None" is left out: it is often a class.
NO_LABEL = {"nan", "n/a", "#n/a", "<na>", "null", "?", "unlabeled", "unlabelled"}
# scikit-learn marks an unlabelled sample with -1, and PyTorch with -100.
NO_CLASS_NUMBER = {"-1", "-100"}
FEW_CLASSES = 20
UNLABELLED = "samples without a label"


def folded(name: object) -> str:
    """What stays the same when a name is typed with other capitals or spaces."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def whole_labels(numbers: np.ndarray) -> np.ndarray:
    """Whole numbers as Python's integers, and NaN as None."""
    labels = np.nan_to_num(numbers).astype(np.int64).astype(object)
    labels[np.isnan(numbers)] = None
    return labels


def number_labels(labels: np.ndarray, config: Config, notes: Notes) -> tuple[np.ndarray, list[Any]]:
    """Each label's class number, or -1 where it is no label; and the classes, sorted."""
    codes, distinct = pd.factorize(labels)
    counts = np.bincount(codes[codes >= 0], minlength=len(distinct))
    named = {"", *map(folded, config.unlabelled)}
    written = {
        label: count
        for label, count in zip(distinct.tolist(), counts.tolist(), strict=True)
        if folded(label) not in named
    }
    if config.exact_labels:
        class_of = {label: label for label in written}
    else:
        absent = _marks_of_no_label({folded(label) for label in written})
        class_of = _merged({k: n for k, n in written.items() if folded(k) not in absent}, notes)
    classes = sorted(set(class_of.values()))
    numbers = {label: number for number, label in enumerate(classes)}
    # The last entry serves the code -1, which pandas gives to None.
    table = [numbers.get(class_of.get(label), -1) for label in distinct.tolist()]
    return np.array([*table, -1])[codes], classes


def _marks_of_no_label(labels: set[str]) -> set[str]:
    marks = set(NO_LABEL)
    # R writes a missing value as NA, but among other codes of two letters it is a region.
    if any(len(label) != 2 or not label.isalpha() for label in labels - marks):
        marks.add("na")
    labels = labels - marks
    if labels == {"-1", "0", "1"}:
        raise InputError(
            "the labels are -1, 0 and 1: pass --exact-labels if -1 is a class, "
            "or --unlabelled -1 if it marks samples without a label"
        )
    others = labels - NO_CLASS_NUMBER
    is_scale = any(label.startswith("-") and label[1:].isdigit() for label in others)
    return marks if is_scale or len(others) < 2 else marks | NO_CLASS_NUMBER


def _merged(counts: dict[Any, int], notes: Notes) -> dict[Any, Any]:
    """The commonest spelling of each label. Single letters keep their case, as A and a differ."""
    spellings = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings[folded(label).rstrip(".") if len(str(label)) > 1 else label].append(label)
    if merged := [" = ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]:
        notes.remarks.append(f"Read as one class, unless you pass --exact-labels: {some(merged)}")
    return {label: group[0] for group in spellings.values() for label in group}


def refuse_measurements(classes: list[Any], counts: np.ndarray) -> None:
    """Stop where whole-number labels look like prices or ages rather than numbers of classes."""
    if len(classes) <= FEW_CLASSES or not isinstance(classes[0], int):
        return
    low, high = classes[0], classes[-1]
    span, are_common = high - low + 1, (counts < 3).mean() < 0.1
    is_numbering = low in (0, 1) and (are_common or len(classes) > 0.95 * span)
    # Codes of classes are far apart and each is common; measurements crowd, or occur once.
    are_codes = span > 2 * len(classes) and are_common
    if not (is_numbering or are_codes) or _is_histogram(counts) or np.median(counts) == 1:
        raise InputError(
            f"the labels are {len(classes):,} different numbers from {low} to {high}, which look "
            "like measurements. The command needs classes: pass --exact-labels if each number is "
            "one; nk.audit in Python also takes regression targets"
        )


def _is_histogram(counts: np.ndarray) -> bool:
    """Whether the counts rise and fall smoothly, which those of numbered classes do not."""
    has_tail = counts[-len(counts) // 10 :].max() < counts.max() / 5
    return bool(
        has_tail and counts.argmax() > 0 and np.corrcoef(counts[1:], counts[:-1])[0, 1] > 0.7
    )
