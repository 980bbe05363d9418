"""MNIST, Fashion-MNIST and their kin: four IDX files, plain or gzipped."""

import gzip
from pathlib import Path

import numpy as np

from ndsgd_kernels.train.files import reading

PREFIXES = {
    "x_train": "train-images",
    "y_train": "train-labels",
    "x_test": "t10k-images",
    "y_test": "t10k-labels",
}
FASHION = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
UNSIGNED_BYTES = b"\0\0\x08"


def idx_files(folder: Path) -> dict[str, Path]:
    """The file of each array that `folder` has; some archives spell `-idx` as `.idx`."""
    found = {
        key: sorted(
            f
            for end in ("", ".gz")
            for f in folder.glob(f"{prefix}[-.]idx?-ubyte{end}")
            if f.is_file()
        )
        for key, prefix in PREFIXES.items()
    }
    return {key: files[0] for key, files in found.items() if files}


def read_idx(folder: Path, fashion: bool) -> dict[str, np.ndarray]:
    arrays = {key: _read_array(file) for key, file in idx_files(folder).items()}
    return arrays | ({"classes": np.array(FASHION)} if fashion else {})


def _read_array(file: Path) -> np.ndarray:
    with reading(file):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        if not content.startswith(UNSIGNED_BYTES):
            raise ValueError("it is not an IDX file of bytes")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
