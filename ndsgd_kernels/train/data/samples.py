"""Samples as the user keeps them, before they become tensors. Every layout is read as columns."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from ndsgd_kernels.train import InputError

Kind = Literal["array", "images", "text", "number", "category"]


@dataclass(frozen=True)
class Column:
    """`values` holds one entry for each sample: a `Picture`, a string, a float or an array."""

    name: str
    kind: Kind
    values: np.ndarray
    spelling: str = ""  # of a number: its decimal mark, or the format of a date

    @property
    def medium(self) -> str | None:
        """What a pretrained encoder must take to read it: "images" or "text"."""
        if self.kind == "array":
            return "images" if self.values.ndim > 2 else None
        return self.kind if self.kind in ("images", "text") else None


@dataclass(frozen=True)
class Samples:
    ids: np.ndarray  # each sample's file or row, as the user would look it up
    columns: list[Column]
    digests: np.ndarray  # int64; of the content, so they outlast moving a file or sorting a table

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, kept: np.ndarray) -> "Samples":
        """The samples under the mask `kept`."""
        if kept.all():
            return self
        columns = [replace(column, values=column.values[kept]) for column in self.columns]
        return Samples(self.ids[kept], columns, self.digests[kept])


@dataclass
class Notes:
    """What reading left out or decided, for the user to see before anything else happens."""

    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    remarks: list[str] = field(default_factory=list)
    unread: int = 0  # samples that were given to be labelled, and will get no label

    def skip(self, what: str, names: Iterable[object]) -> None:
        for name in names:
            self.skipped[what].append(str(name))

    def lines(self, most: int = 10) -> list[str]:
        skips = [
            f"Skipped {what} ({len(names):,}): {some(names, most)}"
            for what, names in self.skipped.items()
        ]
        return skips + self.remarks

    def error(self, message: str) -> InputError:
        """An error that also lists what was skipped, as that is often the cause."""
        return InputError("\n".join(map(printable, [message, *self.lines()])))


@dataclass(frozen=True)
class Labelled:
    """What each reader returns."""

    samples: Samples
    labels: np.ndarray  # whole numbers or strings as they were written, or None
    splits: np.ndarray  # "train", "validation" or "test"
    clean: np.ndarray | None = None  # the true labels, where a benchmark knows them
    names: Sequence[str] = ()  # of the classes, where the labels are their numbers


def digest(content: Any) -> int:
    """64 bits of a hash of a string or a buffer."""
    content = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    hashed = hashlib.sha1(content, usedforsecurity=False).digest()
    return int.from_bytes(hashed[:8], "little", signed=True)


def digests(contents: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(digest, contents), np.int64)


def mixed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A digest of each pair of 64-bit values, by the finaliser of SplitMix64."""
    bits = first.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + second.view(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits.view(np.int64)


def objects(values: Iterable[Any]) -> np.ndarray:
    """A vector of the values as they are; NumPy would pad strings and unpack tuples."""
    return np.fromiter(values, object)


def some(names: Sequence[object], most: int = 10) -> str:
    more = f", and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def printable(text: str) -> str:
    """`text` without what a terminal would obey, or a file could not hold."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
