"""Finds and reads MNIST, Fashion-MNIST, SVHN, CIFAR-10 and CIFAR-100."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.idx import idx_files, read_idx
from ndsgd_kernels.train.files import reading

TORCHVISION_NAMES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "svhn": "SVHN",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
# A file that torchvision keeps under its root, for the data sets that it reads for us.
MARKERS = {
    "svhn": Path("train_32x32.mat"),
    "cifar10": Path("cifar-10-batches-py/data_batch_1"),
    "cifar100": Path("cifar-100-python/train"),
}


def read_standard(path: Path, name: str | None, download: bool) -> dict[str, np.ndarray] | None:
    """The arrays of the data set `name` in `path`; without a name, of the one that is there."""
    if name and download and name not in _find(path):
        for split in ("train", "test"):
            _torchvision_split(name, path, split, download=True)
    found = _find(path)
    if name is None:
        if len(found) > 1:
            raise InputError(f"{path} holds {' and '.join(found)}: choose one with --dataset")
        if not found:
            return None
        (name,) = found
    folder = found.get(name) or (_idx_folder(path) if name not in MARKERS else None)
    if folder is None:
        raise InputError(f"{path} does not hold {name}; --download would fetch it")
    if name not in MARKERS:
        return read_idx(folder, fashion=name == "fashion-mnist")
    _check_files(name, folder)
    arrays = {}
    for split in ("train", "test"):
        part = _torchvision_split(name, folder, split)
        arrays[f"x_{split}"] = part.data
        arrays[f"y_{split}"] = np.asarray(part.labels if name == "svhn" else part.targets)
    if name != "svhn":
        arrays["classes"] = np.array(part.classes)
    return arrays


def _find(path: Path) -> dict[str, Path]:
    """Each data set in `path`, with the folder of its IDX files or else torchvision's root."""
    path, found = path.resolve(), {}
    for folder in filter(None, map(_idx_folder, (path / "MNIST", path / "FashionMNIST", path))):
        own = folder.parent if folder.name == "raw" else folder
        found["fashion-mnist" if "fashion" in own.name.lower() else "mnist"] = folder
    for name, marker in MARKERS.items():
        root = path.parent if path.name == marker.parent.name else path
        if (root / marker).exists():
            found[name] = root
    return found


def _idx_folder(path: Path) -> Path | None:
    return next((folder for folder in (path, path / "raw") if idx_files(folder)), None)


def _torchvision_class(name: str) -> Any:
    try:
        from torchvision import datasets
    except Exception as error:  # Beside another build of torch it raises RuntimeError or OSError.
        raise InputError(f"{name} needs torchvision, which fails to import: {error}") from error
    return getattr(datasets, TORCHVISION_NAMES[name])


def _torchvision_split(name: str, root: Path, split: str, download: bool = False) -> Any:
    choice = {"split": split} if name == "svhn" else {"train": split == "train"}
    with reading(f"{name} in {root}"):
        return _torchvision_class(name)(root, download=download, **choice)


def _check_files(name: str, root: Path) -> None:
    """torchvision refuses a damaged data set without saying which file is at fault.

    Its checksums, which it tests again, are also what makes CIFAR's pickles safe to load.
    """
    kind, folder = _torchvision_class(name), root / MARKERS[name].parent
    if name == "svhn":
        files = [kind.split_list[split][1:] for split in ("train", "test")]
    else:
        files = [*kind.train_list, *kind.test_list, (kind.meta["filename"], kind.meta["md5"])]
    for file, checksum in files:
        with reading(folder / file), (folder / file).open("rb") as content:
            if hashlib.file_digest(content, "md5").hexdigest() != checksum:
                raise ValueError("it differs from the published file")
