"""A data set in memory: inputs as tensors and labels as class numbers."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data import Source
from ndsgd_kernels.train.data.splits import HELD_OUT, held_out_count, shuffled
from ndsgd_kernels.train.encoding import Encoding, fit_and_encode, parts_of


@dataclass(frozen=True)
class Split:
    x: Tensor  # [N, features] or [N, channels, height, width] in uint8 or float32, or tokens
    y: Tensor
    rows: np.ndarray  # each sample's place in the source
    clean: Tensor | None = None  # the true labels where known; used for reports alone

    def __len__(self) -> int:
        return len(self.y)

    def take(self, index: Tensor) -> "Split":
        index = index.sort().values
        # A run of rows needs no copy.
        is_run = len(index) and index[-1] - index[0] + 1 == len(index)
        x = self.x[index[0] : index[-1] + 1] if is_run else self.x[index]
        clean = None if self.clean is None else self.clean[index]
        return Split(x, self.y[index], self.rows[index.numpy()], clean)

    def divide(self, count: int, seed: int) -> tuple["Split", "Split"]:
        """`count` random samples, and the rest."""
        order = shuffled(len(self), seed)
        return self.take(order[:count]), self.take(order[count:])

    def hold_out(self) -> tuple["Split", "Split"]:
        """The samples to train on, and a tenth to score on, the same for every seed."""
        held, rest = self.divide(held_out_count(len(self)), seed=0)
        return rest, held


@dataclass(frozen=True)
class Dataset:
    source: Source
    encoding: Encoding
    train: Split
    test: Split  # the test split, else the validation split, else the samples held out
    validation: Split  # beside a test split; it is only audited
    test_is_held_out: bool

    @property
    def classes(self) -> list[str]:
        return self.source.classes

    @property
    def is_fine_tuned(self) -> bool:
        return self.encoding.get("fine_tuned", False)

    @property
    def has_fixed_features(self) -> bool:
        """Whether distances between the inputs mean something before any training."""
        return self.train.x.ndim == 2 and not self.is_fine_tuned

    def fingerprint(self) -> int:
        """Tells this data from other data, whatever machine read it."""
        # Computed features round differently from one machine to the next, so what they were
        # computed from stands for them.
        names = self.encoding.get("words", [])
        if self.encoding.get("kind") in ("pretrained", "table"):
            names = [p.get("checksum", "") + p.get("column", "") for p in parts_of(self.encoding)]
            inputs = [torch.from_numpy(self.source.samples.digests[self.train.rows])]
        else:
            # Images are stored channels last, so this order needs no copy.
            inputs = [] if names else [self.train.x.movedim(1, -1), self.test.x.movedim(1, -1)]
        checksum = zlib.crc32(" ".join(names).encode())
        for tensor in (*inputs, self.train.y, self.test.y):
            checksum = zlib.crc32(tensor.contiguous().numpy().data, checksum)
        return checksum


def encoded(source: Source, config: Config) -> Dataset:
    """The samples as the model of `config` takes them."""
    fitted = source.rows("train")
    encoding, x = fit_and_encode(source.samples.columns, fitted, source.labels[fitted], config)
    clean = None if source.clean is None else torch.from_numpy(source.clean)
    whole = Split(x, torch.from_numpy(source.labels), np.arange(len(x)), clean)
    train, validation, test, held_out = (
        whole.take(torch.from_numpy(source.rows(split)))
        for split in ("train", "validation", "test", HELD_OUT)
    )
    if not len(test):
        test, validation = validation if len(validation) else held_out, test
    return Dataset(source, encoding, train, test, validation, len(held_out) > 0)
