"""Data sets held in arrays, as in an .npz file."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data.labels import whole_labels
from ndsgd_kernels.train.data.samples import (
    Column,
    Labelled,
    Notes,
    Samples,
    digests,
    objects,
    some,
)
from ndsgd_kernels.train.data.splits import SPLITS, split_named
from ndsgd_kernels.train.files import reading

PARTS = {
    "x": ("x", "data", "features", "embeddings", "images", "inputs"),
    "y": ("y", "label", "labels", "target", "targets"),
}
EXTRAS = ("y_train_clean", "classes")


def read_npz(path: Path, config: Config, notes: Notes) -> dict[str, np.ndarray]:
    """The file's arrays, under the names that `from_arrays` takes."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is damaged, or is no .npz, .csv, .tsv or .parquet file")
    arrays = {}
    with reading(path), np.load(path, allow_pickle=False) as archive:
        # Where `x` stands beside `x_train`, the one that names its split counts.
        for key in sorted(archive.files, key=lambda key: "_" not in key):
            name = _standard_name(key)
            if name is None or name in arrays or (config.began_under == 1 and "valid" in name):
                notes.skip("arrays that are not samples or labels", [key])
                continue
            with reading(f"{key} of {path}"):
                arrays[name] = np.asarray(archive[key])
        if not {"x_train", "y_train"} <= arrays.keys():
            raise InputError(
                f"{path} must hold x_train and y_train, or x and y; it holds {some(archive.files)}"
            )
    return arrays


def read_inputs(path: Path) -> np.ndarray:
    """The samples in an .npy file, or in an .npz its only array of samples, or else x_test."""
    with reading(path):
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return to_inputs(content, str(path))
        with content:
            names = {_standard_name(key) or key: key for key in content.files}
            found = [name for name in names if name.startswith("x_") or len(names) == 1]
            if len(found) != 1 and "x_test" not in found:
                raise InputError(f"{path} must hold x or x_test; it holds {some(content.files)}")
            key = names["x_test" if "x_test" in found else found[0]]
            return to_inputs(content[key], f"{key} of {path}")


def _standard_name(key: str) -> str | None:
    """`x_train` for X, train_images or x_train, and so on."""
    if key.lower() in EXTRAS:
        return key.lower()
    words = re.split("[_ -]", key.lower())
    for part, names in PARTS.items():
        rest = [word for word in words if word not in names]
        if len(rest) == len(words) - 1 <= 1 and (split := split_named(*rest or ["train"])):
            return f"{part}_{split}"
    return None


def from_arrays(source: Path, arrays: Mapping[str, np.ndarray]) -> Labelled:
    splits = [s for s in SPLITS if s == "train" or {f"x_{s}", f"y_{s}"} & arrays.keys()]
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
    for split, x in inputs.items():
        if x.shape[1:] != inputs["train"].shape[1:]:
            shapes = f"{list(inputs['train'].shape[1:])} and {list(x.shape[1:])}"
            raise InputError(f"{source}: x_train and x_{split} hold samples of shapes {shapes}")
    if any(arrays[key].dtype.kind in "SU" for key in labels):
        labels = {key: objects(k if k is None else str(k) for k in y) for key, y in labels.items()}
    ids = [n if s == "train" else f"{s}/{n}" for s in splits for n in range(len(inputs[s]))]
    given = [labels[f"y_{split}"] for split in splits]
    clean = labels.get("y_train_clean")
    names = (
        arrays["classes"].tolist() if "classes" in arrays and arrays["classes"].ndim == 1 else []
    )
    return Labelled(
        array_samples(np.concatenate(list(inputs.values())), objects(ids)),
        np.concatenate(given),
        np.repeat(objects(splits), [len(y) for y in given]),
        None if clean is None else np.concatenate([clean, *given[1:]]),
        [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names],
    )


def array_samples(x: np.ndarray, ids: np.ndarray) -> Samples:
    return Samples(ids, [Column("", "array", x)], digests(x))


def to_inputs(x: np.ndarray, name: str) -> np.ndarray:
    """Vectors as [N, features]; images, with the channel axis anywhere usual, as [N, H, W, C]."""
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
    return x


def _labels(y: np.ndarray, name: str) -> np.ndarray:
    """A vector of integers, strings and None, from a vector, a column, a row or one-hot rows."""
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
            return np.char.strip(np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y).astype(
                object
            )
    if y.dtype.kind not in "buif":
        raise InputError(f"{name} must hold strings or whole numbers, got {y.dtype}")
    if not (usable := np.isnan(y) | np.isfinite(y) & (y == np.floor(y.astype(np.float64)))).all():
        row = usable.argmin()
        raise InputError(f"{name}[{row}] is {y[row].item()!r}, which names no class")
    return whole_labels(y)
