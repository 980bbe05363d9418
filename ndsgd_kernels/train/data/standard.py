"""MNIST, Fashion-MNIST, SVHN, CIFAR-10 and CIFAR-100, in torchvision's layouts."""

from pathlib import Path
from typing import Any

import numpy as np

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.arrays import from_arrays
from ndsgd_kernels.train.data.dataset import Dataset, reading

# torchvision's class for each data set, and a file that it keeps under its root.
LAYOUTS = {
    "mnist": ("MNIST", "MNIST/raw/train-images-idx3-ubyte"),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw/train-images-idx3-ubyte"),
    "svhn": ("SVHN", "train_32x32.mat"),
    "cifar10": ("CIFAR10", "cifar-10-batches-py/data_batch_1"),
    "cifar100": ("CIFAR100", "cifar-100-python/train"),
}


def find_standard(path: Path) -> str | None:
    found = [name for name in LAYOUTS if _root(path, name)]
    if len(found) > 1:
        raise InputError(f"{path} holds {' and '.join(found)}: choose one with --dataset")
    return found[0] if found else None


def _root(path: Path, name: str) -> Path | None:
    """torchvision's root, if `path` is that root or the data set's own folder in it."""
    marker, path = Path(LAYOUTS[name][1]), path.resolve()
    roots = (path, *path.parents)[: len(marker.parts)]
    return next((r for r in roots if path in (r / marker).parents and (r / marker).exists()), None)


def read_standard(path: Path, name: str, download: bool) -> Dataset:
    from torchvision import datasets  # Takes a second, which the other formats need not wait for.

    kind, marker = getattr(datasets, LAYOUTS[name][0]), Path(LAYOUTS[name][1])
    root = _root(path, name)
    if root is None and not download:
        raise InputError(f"{path / marker} does not exist; --download would fetch it")
    root = root or path
    if not download:
        _check_files(kind, root / marker.parent)
    arrays = {}
    for split in ("train", "test"):
        choice = {"split": split} if name == "svhn" else {"train": split == "train"}
        with reading(root / marker.parent):
            part = kind(root, download=download, **choice)
        arrays[f"x_{split}"] = np.asarray(part.data)
        arrays[f"y_{split}"] = np.asarray(part.labels if name == "svhn" else part.targets)
    if name not in ("mnist", "svhn"):
        arrays["classes"] = np.array(part.classes)
    return from_arrays(root / marker.parent, arrays)


def _check_files(kind: Any, folder: Path) -> None:
    """torchvision refuses a damaged data set without saying which file is at fault.

    Its checksums, which it tests again, are also what makes CIFAR's pickles safe to load.
    """
    from torchvision.datasets import CIFAR10, MNIST, SVHN, mnist, utils

    if issubclass(kind, MNIST):
        for archive, _ in kind.resources:
            file = folder / Path(archive).stem
            with reading(file):
                (mnist.read_image_file if "images" in archive else mnist.read_label_file)(str(file))
        return
    if issubclass(kind, CIFAR10):
        files = [*kind.train_list, *kind.test_list, (kind.meta["filename"], kind.meta["md5"])]
    else:
        files = [SVHN.split_list[split][1:] for split in ("train", "test")]
    for name, checksum in files:
        if not utils.check_integrity(folder / name, checksum):
            raise InputError(f"{folder / name} is missing, or differs from the published file")
