"""A data set in memory: inputs as tensors and labels as class numbers."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels.train import InputError

HELD_OUT = 0.1


@dataclass(frozen=True)
class Split:
    x: Tensor  # [N, features] or [N, channels, height, width]; uint8 or float32
    y: Tensor
    ids: np.ndarray  # each sample's row or file in the source
    clean: Tensor | None = None  # the true labels where known; used for reports alone

    def __len__(self) -> int:
        return len(self.y)

    def take(self, index: Tensor) -> "Split":
        index = index.sort().values
        clean = None if self.clean is None else self.clean[index]
        return Split(self.x[index], self.y[index], self.ids[index.numpy()], clean)

    def divide(self, count: int, seed: int) -> tuple["Split", "Split"]:
        """`count` random samples, and the rest."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return self.take(order[:count]), self.take(order[count:])

    def hold_out(self) -> tuple["Split", "Split"]:
        """The samples to train on, and a tenth to score on, the same for every seed."""
        held, rest = self.divide(max(1, round(HELD_OUT * len(self))), seed=0)
        return rest, held


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    classes: list[str]
    test_is_held_out: bool = False
    encoding: dict[str, Any] = field(default_factory=dict)  # how files became inputs

    def with_labels(self, y: Tensor) -> "Dataset":
        return replace(self, train=replace(self.train, y=y))

    def fingerprint(self) -> int:
        """Tells this data from other data, whatever machine read it."""
        # Word vectors round differently from one machine to the next, so the words stand for them.
        words = self.encoding.get("words", [])
        checksum = zlib.crc32(" ".join(words).encode())
        # Images are stored channels last, so this order needs no copy.
        inputs = [] if words else [self.train.x.movedim(1, -1), self.test.x.movedim(1, -1)]
        for tensor in (*inputs, self.train.y, self.test.y):
            checksum = zlib.crc32(tensor.contiguous().numpy().data, checksum)
        return checksum


def assemble(source: Path, train: Split, test: Split | None, classes: list[str]) -> Dataset:
    """Check the splits against each other; without a test split, hold one out."""
    held_out = test is None
    if len(train) < 6:
        raise InputError(f"{source} has {len(train)} training samples; at least 6 are needed")
    trained = set(train.y.tolist())
    if len(trained) < 2:
        raise InputError(f"{source} has only one class to train on; at least two are needed")
    if test is None:
        train, test = train.hold_out()
    elif train.x.shape[1:] != test.x.shape[1:]:
        shapes = f"{list(train.x.shape[1:])} and {list(test.x.shape[1:])}"
        raise InputError(f"{source}: x_train and x_test hold samples of shapes {shapes}")
    elif untrained := set(test.y.tolist()) - trained:
        names = ", ".join(repr(classes[number]) for number in sorted(untrained)[:5])
        message = f"{source}: the test split has classes that the training split lacks: {names}"
        if not trained & set(test.y.tolist()):
            raise InputError(message)
        warnings.warn(message, stacklevel=2)
    return Dataset(train, test, classes, held_out)


@contextmanager
def reading(name: Path | str) -> Iterator[None]:
    """Name the file in whatever its parser raises; damaged files raise nearly anything."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {name}: {str(error) or type(error).__name__}") from error
