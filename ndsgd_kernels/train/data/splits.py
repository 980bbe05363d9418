"""Recognises the names of splits, and holds samples out where there is no test split."""

import re

import numpy as np
import pandas as pd
import torch

from ndsgd_kernels.train.data.samples import mixed

SPELLINGS = {
    "train": "train|training|trainval",
    "validation": "val|valid|validate|validation|dev|eval",
    "test": "test|testing",
}
SPLITS = tuple(SPELLINGS)
HELD_OUT = "held out"
DROPPED = "dropped"
HELD_OUT_SHARE = 0.1


def split_named(name: str) -> str | None:
    """The split that a name such as `seg_train`, `val2017` or `TestSet` stands for."""
    for split, words in SPELLINGS.items():
        if re.search(rf"(?<![a-z])({words})(set|data|images)?(?![a-z])", name.lower()):
            return split
    return None


def held_out_count(samples: int) -> int:
    return max(1, round(HELD_OUT_SHARE * samples))


def hold_out(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The places of a tenth of the samples, chosen by content and not by name, order or seed."""
    # Equal samples draw different lots, or a table of few distinct rows would lose whole kinds.
    lots = mixed(digests, pd.Series(digests).groupby(digests).cumcount().to_numpy(np.int64))
    order = lots.argsort()
    # Each class keeps a sample to train on.
    spare = pd.Series(labels[order]).duplicated(keep="last").to_numpy()
    return order[spare][: held_out_count(len(order))]


def shuffled(count: int, seed: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
