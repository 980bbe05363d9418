"""Reads a user's data set, whatever its layout, and checks it before any training starts."""

from pathlib import Path

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data.arrays import read_npz
from ndsgd_kernels.train.data.dataset import Dataset, Split
from ndsgd_kernels.train.data.folders import read_folders
from ndsgd_kernels.train.data.standard import find_standard, read_standard

__all__ = ["Dataset", "Split", "load_data"]


def load_data(config: Config) -> Dataset:
    path = Path(config.data)
    if not config.data:
        raise InputError("--data is required")
    if not path.exists() and not config.download:
        raise InputError(f"{path} does not exist")
    if path.is_file():
        return read_npz(path)
    if name := config.dataset or find_standard(path):
        return read_standard(path, name, config.download)
    return read_folders(path, config.image_size)
