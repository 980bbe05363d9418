"""Folders of images or of text files, one for each class."""

import os
import unicodedata
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.dataset import Dataset, Split, assemble
from ndsgd_kernels.train.data.images import SUFFIXES, image_encoding, read_images
from ndsgd_kernels.train.data.text import encode_texts, read_text, text_encoding

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "icon\r", "@eadir")


def read_folders(root: Path, image_size: int | None) -> Dataset:
    """`root` holds the classes' folders, or a `train` folder and perhaps a `test` one that do."""
    splits = [_by_class(folder) for folder in _split_folders(root)]
    pictured = [file.suffix.lower() in SUFFIXES for file in splits[0]]
    images = 2 * sum(pictured) >= len(pictured)
    stray = [f for split in splits for f in split if (f.suffix.lower() in SUFFIXES) != images]
    # An image folder often has notes or annotations beside the images.
    if stray:
        kind = "images" if images else "text"
        warnings.warn(f"skipped {len(stray)} files that are not {kind}: {stray[0]}", stacklevel=2)
    skipped = set(stray)
    splits = [{f: name for f, name in split.items() if f not in skipped} for split in splits]
    files = np.array([file for split in splits for file in split])
    classes = sorted({name for split in splits for name in split.values()})
    numbers = {name: number for number, name in enumerate(classes)}

    # Until the split is final, x holds each sample's place in `files`.
    parts, start = [], 0
    for split in filter(None, splits):
        y = torch.tensor([numbers[name] for name in split.values()])
        ids = np.array([file.relative_to(root).as_posix() for file in split])
        parts.append(Split(torch.arange(start, start + len(y)), y, ids))
        start += len(y)
    data = assemble(root, parts[0], parts[1] if len(parts) > 1 else None, classes)
    train, test = (list(files[split.x.numpy()]) for split in (data.train, data.test))
    if images:
        encoding = image_encoding(train, image_size)
        x_train, x_test = (read_images(part, encoding) for part in (train, test))
    else:
        texts = [[read_text(file) for file in part] for part in (train, test)]
        encoding = text_encoding(texts[0], root)
        x_train, x_test = (encode_texts(part, encoding) for part in texts)
    return replace(
        data,
        train=replace(data.train, x=x_train),
        test=replace(data.test, x=x_test),
        encoding=encoding,
    )


def _split_folders(root: Path) -> list[Path]:
    folders = {folder.name.lower(): folder for folder in _entries(root) if folder.is_dir()}
    train, test = (
        [folders[n] for n in names if n in folders] for names in (TRAIN_NAMES, TEST_NAMES)
    )
    # A folder of vehicles has a class named "train", but no folders in that one.
    if not train or not any(entry.is_dir() for entry in _entries(train[0])):
        return [root]
    labelled = [folder for folder in test if any(entry.is_dir() for entry in _entries(folder))]
    return [train[0], *labelled[:1]]


def _by_class(folder: Path) -> dict[Path, str]:
    """Each file under `folder`'s subfolders, with its class."""
    files = {
        # macOS and Linux spell accents differently.
        file: unicodedata.normalize("NFC", entry.name)
        for entry in _entries(folder)
        if entry.is_dir()
        for file in _files(entry, frozenset([folder.resolve()]))
    }
    if not files:
        raise InputError(f"{folder} must hold one folder of images or text files for each class")
    return files


def _files(folder: Path, above: frozenset[Path]) -> list[Path]:
    if folder.resolve() in above:
        raise InputError(f"{folder} links to a folder that contains it")
    above |= {folder.resolve()}
    return [f for e in _entries(folder) for f in (_files(e, above) if e.is_dir() else [e])]


def _entries(folder: Path) -> list[Path]:
    return [
        folder / name
        for name in sorted(os.listdir(folder))
        if not name.startswith((".", "~$")) and name.lower() not in SYSTEM_FILES
    ]
