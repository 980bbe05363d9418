"""Folders of images or of text files, one for each class."""

import mimetypes
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data.images import SUFFIXES, picture_samples, survey
from ndsgd_kernels.train.data.samples import Labelled, Notes, Samples, objects, some
from ndsgd_kernels.train.data.splits import split_named
from ndsgd_kernels.train.data.text import read_texts, text_samples

SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "icon\r", "@eadir")
# Some of these begin with enough readable bytes to pass for text.
NOT_TEXT = ("image/", "audio/", "video/", "application/pdf", "application/zip", "application/vnd")
VERSION_1_SPLITS = ("train", "training", "test", "testing", "val", "valid", "validation")

# Files, each with the names of the folders that lead to it.
Tree = dict[Path, tuple[str, ...]]


def read_folders(root: Path, config: Config, notes: Notes) -> Labelled:
    """`root` holds the classes' folders, or folders of splits that do."""
    tree = {file: file.parts[len(root.parts) : -1] for file in list_files(root)}
    images = _holds_images([file for file, folders in tree.items() if folders])
    of_kind = files_of_kind(list(tree), images, notes)
    placed = _place(root, {file: tree[file] for file in of_kind}, config)
    notes.skip("files outside the classes' folders", (f for f in of_kind if f not in placed))
    ids = objects(Path(*tree[file], file.name).as_posix() for file in placed)
    samples, readable = read_files(list(placed), ids, images, config.encoding, notes)
    if not len(samples):
        endings = Counter(file.suffix.lower() or "no ending" for file in tree)
        found = some([f"{ending}: {count}" for ending, count in endings.most_common()]) or "none"
        raise InputError(
            f"{root} must hold a folder of images or text files for each class. Its files are "
            f"{found}. Images can be {' '.join(sorted(SUFFIXES))}; to read a table, name its file"
        )
    splits, labels = (objects(part)[readable] for part in zip(*placed.values(), strict=True))
    if lost := sorted({label for _, label in placed.values()} - set(labels)):
        raise notes.error(f"no file of {some(lost)} in {root} is readable")
    return Labelled(samples, labels, splits)


def list_files(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """All files under `folder` in sorted order, but for hidden and system files."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} links to a folder that contains it")
    files = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.name.startswith((".", "~$")) and entry.name.lower() not in SYSTEM_FILES:
            path = folder / entry.name
            files += list_files(path, above | {real}) if entry.is_dir() else [path]
    return files


def files_of_kind(files: Sequence[Path], images: bool, notes: Notes) -> list[Path]:
    """Those of `files` that are named like images, or else that could be text."""
    fits = [
        file.suffix.lower() in SUFFIXES if images else not _is_media(file.suffix.lower())
        for file in files
    ]
    strays = (file for file, fit in zip(files, fits, strict=True) if not fit)
    notes.skip(f"files that are not {'images' if images else 'text'}", strays)
    return [file for file, fit in zip(files, fits, strict=True) if fit]


def read_files(
    files: Sequence[Path], ids: np.ndarray, images: bool, encodings: Sequence[str], notes: Notes
) -> tuple[Samples, np.ndarray]:
    """The samples in `files`, and a mask of the files that gave one."""
    contents: list = survey(files, notes) if images else read_texts(files, encodings, notes)
    readable = np.array([content is not None for content in contents], bool)
    gather = picture_samples if images else text_samples
    return gather([c for c in contents if c is not None], ids[readable]), readable


def _is_media(suffix: str) -> bool:
    return suffix in SUFFIXES or mimetypes.types_map.get(suffix, "").startswith(NOT_TEXT)


def _holds_images(files: Sequence[Path]) -> bool:
    """Whether images outnumber the other files, not counting those named after an image."""
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    names = {file.stem for file in images} | {file.name for file in images}
    # 1.json, 1.jpg.json and 1_mask.txt all belong to 1.jpg.
    others = sum(not names & {file.stem, file.stem.rpartition("_")[0]} for file in files)
    return len(images) >= max(others, 1)


def _place(root: Path, tree: Tree, config: Config) -> dict[Path, tuple[str, str]]:
    """The split and the class of each file that has both."""
    tops = _by_first_folder(_unwrapped(tree))
    inner = {name: set(_by_first_folder(files)) for name, files in tops.items()}
    roles = {name: _role(name, config) for name in tops}
    if any(roles[name] == "train" and inner[name] for name in tops):
        others = [name for name in tops if roles[name] is None]
        is_tested = any(roles[name] in ("test", "validation") and inner[name] for name in tops)
        if others and not is_tested and config.began_under > 1:
            train = next(name for name in tops if roles[name] == "train" and inner[name])
            raise InputError(
                f"{root / train} may be a split, or a class like {some(others)}: pass --no-splits "
                "if it is a class, or give it as --data"
            )
        return _in_splits(tops, roles)
    if len(tops) > 1 and all(roles.values()) and config.began_under > 1:
        raise InputError(
            f"{some(list(tops))} in {root} look like splits, but no training split holds a folder "
            "for each class: give a table of paths and labels, or pass --no-splits"
        )
    # Every folder has the same folders in it, and nothing else.
    shared = next(iter(inner.values()), set())
    is_grid = len(shared) > 1 and all(
        inner[name] == shared and all(files.values()) for name, files in tops.items()
    )
    if is_grid and len(tops) > 1 and config.splits and config.began_under > 1:
        if not all(map(split_named, shared)):
            raise InputError(
                f"in {root}, each of {some(list(tops))} holds {some(sorted(shared))}: pass "
                "--no-splits if the former are the classes, or name them train and test"
            )
        return {
            file: (str(split_named(folders[0])), name)
            for name, files in tops.items()
            for file, folders in files.items()
        }
    return {file: ("train", name) for name, files in tops.items() for file in files}


def _in_splits(tops: dict[str, Tree], roles: dict[str, str | None]) -> dict[Path, tuple[str, str]]:
    placed: dict[Path, tuple[str, str]] = {}
    for name in sorted(tops, key=lambda name: roles[name] != "train"):
        classes, trained = _by_first_folder(tops[name]), {label for _, label in placed.values()}
        if not trained & classes.keys():
            classes = _by_first_folder(_unwrapped(tops[name]))
        # A folder such as test/images holds no labels.
        is_labelled = roles[name] == "train" or len(classes) > 1 or trained & classes.keys()
        if (split := roles[name]) and is_labelled:
            placed |= {file: (split, label) for label, files in classes.items() for file in files}
    return placed


def _role(name: str, config: Config) -> str | None:
    is_known = config.began_under > 1 or name.lower() in VERSION_1_SPLITS
    return split_named(name) if config.splits and is_known else None


def _by_first_folder(tree: Tree) -> dict[str, Tree]:
    groups: dict[str, Tree] = defaultdict(dict)
    for file, folders in tree.items():
        if folders:
            # macOS and Linux spell accents differently.
            groups[unicodedata.normalize("NFC", folders[0])][file] = folders[1:]
    return groups


def _unwrapped(tree: Tree) -> Tree:
    """`tree` without the single folder that an archive often unpacks into."""
    groups = list(_by_first_folder(tree).values())
    return _unwrapped(groups[0]) if len(groups) == 1 and any(groups[0].values()) else tree
