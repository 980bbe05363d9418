"""Data sets held in arrays, as in an .npz file."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.dataset import Dataset, Split, assemble, reading

KEYS = ("x_train", "y_train", "x_test", "y_test", "y_train_clean", "classes")


def read_npz(path: Path) -> Dataset:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file, or is damaged")
    arrays = {}
    with reading(path), np.load(path, allow_pickle=False) as archive:
        for key in archive.files:
            if key.lower() in KEYS:
                with reading(f"{key} of {path}"):
                    arrays[key.lower()] = np.asarray(archive[key])
    return from_arrays(path, arrays)


def from_arrays(source: Path, arrays: Mapping[str, np.ndarray]) -> Dataset:
    splits = ["train", "test"] if {"x_test", "y_test"} & arrays.keys() else ["train"]
    for key in (f"{part}_{split}" for split in splits for part in "xy"):
        if key not in arrays:
            raise InputError(f"{source} has no array named {key}")
    labels = {key: _labels(a, f"{source}: {key}") for key, a in arrays.items() if key[0] == "y"}
    inputs = {split: to_inputs(arrays[f"x_{split}"], f"{source}: x_{split}") for split in splits}
    for key, y in labels.items():
        split = key.split("_")[1]
        if len(y) != len(inputs[split]):
            lengths = f"x_{split} has {len(inputs[split])} samples but {key} has {len(y)} labels"
            raise InputError(f"{source}: {lengths}")
    values = np.unique(np.concatenate(list(labels.values())))
    numbers = {
        key: torch.from_numpy(np.searchsorted(values, y.astype(values.dtype)))
        for key, y in labels.items()
    }
    train, *test = (
        Split(x, numbers[f"y_{split}"], np.arange(len(x)), numbers.get(f"y_{split}_clean"))
        for split, x in inputs.items()
    )
    return assemble(source, train, test[0] if test else None, _names(values, arrays.get("classes")))


def to_inputs(x: np.ndarray, name: str) -> Tensor:
    """Vectors as [N, features]; images, with the channel axis anywhere usual, as [N, C, H, W]."""
    if x.dtype.kind not in "buif":
        raise InputError(f"{name} must hold real numbers, got {x.dtype}")
    if not 1 <= x.ndim <= 4 or x.size == 0:
        raise InputError(f"{name} must hold vectors or images, got shape {list(x.shape)}")
    if x.ndim in (1, 3):
        x = x[..., None]
    elif x.ndim == 4 and x.shape[1] < x.shape[3]:
        x = x.transpose(0, 2, 3, 1)
    with np.errstate(over="ignore"):
        x = np.require(x, np.uint8 if x.dtype == np.uint8 else np.float32, ["C", "W"])
    if x.dtype != np.uint8 and not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
        raise InputError(f"{name}[{finite.argmin()}] holds a value that is not a finite float32")
    return torch.from_numpy(x).movedim(-1, 1)


def _labels(y: np.ndarray, name: str) -> np.ndarray:
    """A vector of integers or strings, from a vector, a column, a row or one-hot rows."""
    if y.ndim == 2 and 1 in y.shape:
        y = y.ravel()
    elif (
        y.ndim == 2
        and y.dtype.kind in "buif"
        and ((y == 1).sum(1) == 1).all()
        and (y.sum(1) == 1).all()
    ):
        y = y.argmax(1)
    if y.ndim != 1:
        raise InputError(f"{name} must hold one label for each sample, got shape {list(y.shape)}")
    if y.dtype.kind in "SU":
        with reading(name):
            y = np.char.strip(np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y)
        usable = y != ""
    elif y.dtype.kind in "buif":
        usable = np.isfinite(y) & (y == np.floor(y.astype(np.float64)))
    else:
        raise InputError(f"{name} must hold strings or whole numbers, got {y.dtype}")
    if not usable.all():
        row = usable.argmin()
        raise InputError(f"{name}[{row}] is {y[row].item()!r}, which names no class")
    return y if y.dtype.kind == "U" else y.astype(np.int64)


def _names(values: np.ndarray, names: np.ndarray | None) -> list[str]:
    """The labels as text, or the entries of `names` that they stand for."""
    if names is not None and names.ndim == 1 and values.dtype.kind == "i":
        if len(names) == len(values):
            values = names
        elif values[0] == 0 and values[-1] < len(names):
            values = names[values]
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.tolist()]
