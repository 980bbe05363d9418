"""Writes samples as users keep them, and reads them back as the command does."""

import csv

from PIL import Image

from ndsgd_kernels.train.config import Config
from ndsgd_kernels.train.data import read_source
from ndsgd_kernels.train.dataset import encoded


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, **options):
    return read_source(Config(data=str(path), **options))


def load(path, **options):
    config = Config(data=str(path), **{"model": "mlp"} | options)
    return encoded(read_source(config), config)


def rows_of(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def save_rows(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path
