"""Text files in whatever encoding they were saved."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chardet
import numpy as np

from ndsgd_kernels.train import InputError
from ndsgd_kernels.train.data.samples import Column, Notes, Samples, digests, objects
from ndsgd_kernels.train.files import reading

# Codes that hide in plain ASCII, where a stray "~{" or "+A" would be taken for them.
SEVEN_BIT = ("hz", "utf-7")
# Exports pad a field with a few; a file that is full of them is binary.
MOST_NULS = 0.1


def read_text(file: Path, encodings: Sequence[str] = ()) -> str:
    """The file's text, in the likeliest of `encodings`, or of all."""
    with reading(file):
        content = file.read_bytes()
        encoding = encodings[0] if len(encodings) == 1 else _likeliest(content, encodings)
        text = content.decode(encoding).removeprefix("\ufeff")
    if text.count("\0") > MOST_NULS * len(text):
        raise InputError(f"{file} is not text, or is damaged")
    return text


def _likeliest(content: bytes, encodings: Sequence[str]) -> str:
    among: dict[str, Any] = {"include_encodings": encodings or None, "exclude_encodings": SEVEN_BIT}
    return chardet.detect(content, max_bytes=len(content) + 1, **among)["encoding"] or "utf-8"


def read_texts(files: Sequence[Path], encodings: Sequence[str], notes: Notes) -> list[str | None]:
    """Each file's text, or None where it has none."""

    def attempt(file: Path) -> str | None:
        try:
            return read_text(file, encodings)
        except InputError:
            notes.skip("files that cannot be read as text", [file])
            return None

    return [attempt(file) for file in files]


def text_samples(texts: Sequence[str], ids: np.ndarray) -> Samples:
    values = objects(unicodedata.normalize("NFKC", text) for text in texts)
    return Samples(ids, [Column("", "text", values)], digests(values))
