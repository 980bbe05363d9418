"""Applies a run's subset and label noise to its data."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import ndsgd_kernels as nk
from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data.matrix import read_matrix
from ndsgd_kernels.train.dataset import Dataset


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
    matrix = _matrix(config, data.classes, generator)
    if matrix is not None and (config.noise or config.noise_kind == "matrix"):
        clean = train.y if train.clean is None else train.clean
        train = replace(train, y=nk.corrupt_labels(train.y, matrix, generator), clean=clean)
    return replace(data, train=train), matrix


def _matrix(config: Config, names: list[str], generator: torch.Generator) -> Tensor | None:
    if config.noise_matrix:
        return read_matrix(Path(config.noise_matrix), names)
    if not config.noise:
        return None
    classes = len(names)
    if config.noise_kind != "permutation":
        return nk.noise_matrix(config.noise_kind, classes, config.noise)
    # One cycle through all the classes, so that none keeps its labels.
    cycle = torch.randperm(classes, generator=generator)
    return nk.noise_matrix(cycle.roll(-1)[cycle.argsort()], classes, config.noise)
