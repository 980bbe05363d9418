"""Applies a run's subset and label noise to its data."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import ndsgd_kernels as nk
from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data import Dataset
from ndsgd_kernels.train.data.dataset import reading
from ndsgd_kernels.train.data.text import read_text


def prepare(data: Dataset, config: Config) -> tuple[Dataset, Tensor | None]:
    """The data as the run sees it, and the noise matrix if there is one."""
    train = data.train
    if config.train_size is not None:
        if config.train_size > len(train):
            raise InputError(
                f"--train-size is {config.train_size}, but there are {len(train)} samples"
            )
        train = train.divide(config.train_size, config.seed_for("subset"))[0]
    generator = torch.Generator().manual_seed(config.seed_for("noise"))
    matrix = _matrix(config, len(data.classes), generator)
    if matrix is not None and (config.noise or config.noise_kind == "matrix"):
        clean = train.y if train.clean is None else train.clean
        train = replace(train, y=nk.corrupt_labels(train.y, matrix, generator), clean=clean)
    return replace(data, train=train), matrix


def _matrix(config: Config, classes: int, generator: torch.Generator) -> Tensor | None:
    if config.noise_matrix:
        return _read_matrix(Path(config.noise_matrix), classes)
    if not config.noise:
        return None
    if config.noise_kind != "permutation":
        return nk.noise_matrix(config.noise_kind, classes, config.noise)
    # One cycle through all the classes, so that none keeps its labels.
    cycle = torch.randperm(classes, generator=generator)
    return nk.noise_matrix(cycle.roll(-1)[cycle.argsort()], classes, config.noise)


def _read_matrix(path: Path, classes: int) -> Tensor:
    with reading(path):
        if path.suffix.lower() == ".npy":
            rows = np.load(path, allow_pickle=False).tolist()
        else:
            lines = (re.findall(r'[^,;"\s]+', line) for line in read_text(path).splitlines())
            rows = [cells for cells in lines if cells]
        if [len(row) for row in rows] != [classes] * classes:
            raise ValueError(f"it must hold only {classes} rows of {classes} numbers such as 0.25")
        return nk.check_noise_matrix(torch.from_numpy(np.array(rows, dtype=np.float64)))
