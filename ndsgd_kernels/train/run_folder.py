"""The folder that a run writes, and the migration of those that earlier releases wrote."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import torch

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import FIXED_NDSGD, VERSION, Config, flag
from ndsgd_kernels.train.files import atomic, reading

# summary.json marks a finished run, so it is written last and removed first.
FILES = (
    "summary.json",
    "checkpoint.pt",
    "model.pt",
    "metrics.csv",
    "curves.png",
    "suspects.csv",
    "suspects.png",
    "report.html",
    "tsne.png",
    "config.json",
)
# A copy of --fixes. It is a person's work, so --overwrite leaves it.
FIXES = "fixes-applied.csv"
# Where the data lies and how it is found. The checkpoint knows its content, so these may change.
UNCOMPARED = ("data", "download", "images", "fixes", "encoding")
VERSION_1_SETTINGS: dict[str, Any] = {
    "began_under": 1,
    "exact_labels": True,
    "encoding": ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252"),
}
VERSION_1_ENCODINGS = {"images": {"levels": None}, "text": {"splitter": "spaced_letters"}}


def write(path: Path, content: dict[str, Any]) -> None:
    """Store `content` with the format's version, as JSON or as tensors by the file's suffix."""
    content = {"version": VERSION, **content}
    with atomic(path) as file:
        if path.suffix == ".json":
            file.write(json.dumps(content, indent=2).encode() + b"\n")
        else:
            torch.save(content, file)


def read(path: Path) -> dict[str, Any]:
    with reading(path):
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        if (version := content.pop("version", None)) not in range(1, VERSION + 1):
            raise ValueError(f"its format is version {version}; this release reads 1 to {VERSION}")
        if version == 1 and path.name == "config.json":
            content |= VERSION_1_SETTINGS
        if version == 1 and (encoding := content.get("encoding")) and path.name == "model.pt":
            encoding |= VERSION_1_ENCODINGS[encoding["kind"]]
    return content


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run in `folder`; none if there is no run."""
    if not (folder / "config.json").exists():
        return {}
    with reading(folder / "config.json"):
        return asdict(Config(**read(folder / "config.json")))


def inherited_settings(folder: Path) -> dict[str, Any]:
    """What further runs in `folder` need to read the data as the runs in it did."""
    for file in folder.glob("*/config.json"):
        if stored_settings(file.parent)["began_under"] == 1:
            return VERSION_1_SETTINGS | FIXED_NDSGD
    return {}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other commands out of `folder`. The system frees the lock if this process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"another ndsgd command is at work in {folder}: wait for it, or pass another --out"
        ) from error
    with held:
        yield


def _check(folder: Path, config: Config, resume: bool, overwrite: bool) -> bool:
    """Refuse a folder that holds another run; return whether it holds this one."""
    if overwrite:
        return False
    if resume and (stored := stored_settings(folder)):
        for name, value in asdict(config).items():
            if stored[name] != value and name not in UNCOMPARED:
                raise InputError(
                    f"{folder} holds a run with {flag(name)} {stored[name]}, not {value}: "
                    "pass --overwrite to replace it, or another --out"
                )
        return True
    if present := [name for name in FILES if (folder / name).exists()]:
        raise InputError(
            f"{folder} already holds a run ({present[0]}): "
            "pass --resume to continue it, --overwrite to replace it, or another --out"
        )
    return False


def check_early(folder: Path, config: Config, resume: bool, overwrite: bool) -> None:
    """Raise what `locked` and `claim` would, and change nothing."""
    if folder.exists():
        with locked(folder):
            _check(folder, config, resume, overwrite)


def claim(folder: Path, config: Config, resume: bool, overwrite: bool) -> None:
    """Make `folder` this run's, without touching another run's files unless told to."""
    if not _check(folder, config, resume, overwrite):
        folder.mkdir(parents=True, exist_ok=True)
        keep_fixes(folder, config)
        _clear(folder)
        write(folder / "config.json", asdict(config))


def keep_fixes(folder: Path, config: Config) -> None:
    """Copy the fixes into `folder`, as they may be the very file that is about to be replaced."""
    if config.fixes:
        with atomic(folder / FIXES) as file:
            file.write(Path(config.fixes).read_bytes())


def _clear(folder: Path) -> None:
    for earlier_round in folder.glob("round-*/config.json"):
        _clear(earlier_round.parent)
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
