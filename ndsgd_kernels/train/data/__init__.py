"""Reads a user's data set, whatever its layout, and checks it before any slow work starts."""

from pathlib import Path

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data import sheets
from ndsgd_kernels.train.data.arrays import from_arrays, read_npz
from ndsgd_kernels.train.data.fixes import apply_fixes
from ndsgd_kernels.train.data.folders import read_folders
from ndsgd_kernels.train.data.samples import Labelled, Notes
from ndsgd_kernels.train.data.source import Source, assemble
from ndsgd_kernels.train.data.standard import read_standard
from ndsgd_kernels.train.data.tables import NoLabels, read_tables, split_files

__all__ = ["Source", "read_source"]

TABLE_OPTIONS = ("label", "columns", "ignore", "images")


def read_source(config: Config, scored: bool = True) -> Source:
    """The data of `config`, with its fixes. If a model will be `scored`, a split is held out."""
    path, notes = Path(config.data), Notes()
    if not config.data:
        raise InputError("--data is required")
    if not path.exists() and not config.download:
        raise InputError(f"{path} does not exist")
    source = assemble(path, _read(path, config, notes), config, notes, scored)
    return apply_fixes(source, Path(config.fixes)) if config.fixes else source


def _read(path: Path, config: Config, notes: Notes) -> Labelled:
    if path.suffix.lower() in (*sheets.SUFFIXES, *sheets.WORKBOOKS, ".txt") and path.is_file():
        return read_tables([path], config, notes)
    if path.is_dir() and config.began_under > 1 and (files := split_files(path)):
        try:
            return read_tables(files, config, notes)
        except NoLabels:  # It may only describe the classes' folders beside it.
            if config.label != Config.label or not any(e.is_dir() for e in path.iterdir()):
                raise
    for name in TABLE_OPTIONS:
        if getattr(config, name) != getattr(Config, name):
            raise InputError(f"--{name} is for tables, and {path} is no CSV, TSV or Parquet file")
    if path.is_file():
        return from_arrays(path, read_npz(path, config, notes))
    if arrays := read_standard(path, config.dataset, config.download):
        return from_arrays(path, arrays)
    return read_folders(path, config, notes)
