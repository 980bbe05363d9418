"""Image files of any size and mode as one uint8 tensor."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ndsgd_kernels.train.data.dataset import reading

# Formats that Pillow decodes itself; it would hand EPS to Ghostscript.
FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}
LONGEST_SIDE = 64


def image_encoding(files: Sequence[Path], side: int | None) -> dict[str, Any]:
    """Grey if every image is, at `side`, or else at the median size but no larger than 64."""
    sizes, grey = [], True
    for file in files:
        with reading(file), Image.open(file, formats=FORMATS) as image:
            sizes.append(image.size)
            grey &= image.mode != "P" and Image.getmodebase(image.mode) == "L"
    median = [statistics.median_low(sides) for sides in zip(*sizes, strict=True)]
    shrink = min(1, LONGEST_SIDE / max(median))
    size = [side or max(1, round(length * shrink)) for length in median]
    return {"kind": "images", "mode": "L" if grey else "RGB", "size": size}


def read_images(files: Sequence[Path], encoding: dict[str, Any]) -> Tensor:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        pixels = np.stack(list(pool.map(lambda file: _read(file, encoding), files)))
    return torch.from_numpy(pixels).movedim(-1, 1)


def _read(file: Path, encoding: dict[str, Any]) -> np.ndarray:
    size = tuple(encoding["size"])
    with reading(file), Image.open(file, formats=FORMATS) as opened:
        opened.draft(None, (2 * max(size),) * 2)
        image = ImageOps.exif_transpose(opened)
        # Pillow would clip deep images at 255, which leaves them white or black.
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image, dtype=np.float32)
            white = next(
                (w for w in (1, 255) if image.mode[:2] != "I;" and values.max() <= w), 65535
            )
            image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return np.atleast_3d(np.asarray(image.convert(encoding["mode"]).resize(size)))
