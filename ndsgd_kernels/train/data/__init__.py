"""Reads a user's data set, whatever its layout, and checks it before any training starts."""

from pathlib import Path

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data.arrays import read_npz
from ndsgd_kernels.train.data.dataset import Dataset, Split
from ndsgd_kernels.train.data.folders import read_folders
from ndsgd_kernels.train.data.standard import read_standard

__all__ = ["Dataset", "Split", "load_data"]


def load_data(config: Config) -> Dataset:
    path = Path(config.data)
    if not config.data:
        raise InputError("--data is required")
    if not path.exists() and not config.download:
        raise InputError(f"{path} does not exist")
    if path.is_file():
        return read_npz(path)
    standard = read_standard(path, config.dataset, config.download)
    return standard or read_folders(path, config.image_size)
