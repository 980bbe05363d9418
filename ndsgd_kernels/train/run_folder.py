"""The folder that a run writes. Every file appears whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config, flag
from ndsgd_kernels.train.data.dataset import reading

VERSION = 1

# summary.json marks a finished run, so it is written last and removed first.
FILES = (
    "summary.json",
    "checkpoint.pt",
    "model.pt",
    "metrics.csv",
    "curves.png",
    "suspects.csv",
    "suspects.png",
    "tsne.png",
    "config.json",
)


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes `path`'s place once it is wholly on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
        if (version := content.pop("version", None)) != VERSION:
            raise ValueError(f"its format is version {version}, and this release reads {VERSION}")
    return content


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run in `folder`; none if there is no run."""
    if not (folder / "config.json").exists():
        return {}
    with reading(folder / "config.json"):
        return asdict(Config(**read(folder / "config.json")))


def claim(folder: Path, config: Config, resume: bool, overwrite: bool) -> None:
    """Make `folder` this run's, without touching another run's files unless told to."""
    if overwrite:
        _clear(folder)
    if resume and (stored := stored_settings(folder)):
        for name, value in asdict(config).items():
            # The data may have moved; the checkpoint knows its content.
            if stored[name] != value and name not in ("data", "download"):
                raise InputError(
                    f"{folder} holds a run with {flag(name)} {stored[name]}, not {value}: "
                    "pass --overwrite to replace it, or another --out"
                )
        return
    if present := [name for name in FILES if (folder / name).exists()]:
        raise InputError(
            f"{folder} already holds a run ({present[0]}): "
            "pass --resume to continue it, --overwrite to replace it, or another --out"
        )
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "config.json", asdict(config))


def _clear(folder: Path) -> None:
    for earlier_round in folder.glob("round-*/config.json"):
        _clear(earlier_round.parent)
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
