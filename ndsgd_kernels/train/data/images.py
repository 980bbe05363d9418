"""Image files of any size, mode and depth, as 8-bit pixels."""

import json
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pi_heif
import torch
from PIL import Image, ImageOps

from ndsgd_kernels.train.cache import Cache
from ndsgd_kernels.train.data.samples import Column, Notes, Samples, digest, objects
from ndsgd_kernels.train.files import reading
from ndsgd_kernels.train.progress import progress_bar

pi_heif.register_heif_opener()
# Formats that are decoded in this process; Pillow would hand EPS to Ghostscript.
FORMATS = ("AVIF", "BMP", "GIF", "HEIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}
SURVEY_BATCH = 256

# The values that become black and white.
Levels = Sequence[float]


class Picture(NamedTuple):
    """An image file that is known to decode."""

    path: Path
    digest: int
    size: Sequence[int]
    is_grey: bool
    extremes: Levels | None  # its lowest and highest value, if it has more than 8 bits


def survey(files: Sequence[Path], notes: Notes) -> list[Picture | None]:
    """Decode each file once, so that all damaged ones are known before any slow work starts."""
    cache = Cache("pictures-1")
    pictures: list[Picture | None] = []
    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        progress_bar(total=len(files), desc="Reading", unit="image", delay=2) as progress,
    ):
        for start in range(0, len(files), SURVEY_BATCH):
            batch = files[start : start + SURVEY_BATCH]
            keys = list(pool.map(_file_digest, batch))
            known = cache.get(keys)
            new = {key: file for key, file in zip(keys, batch, strict=True) if key not in known}
            found = dict(zip(new, pool.map(_facts, new.values()), strict=True))
            readable = {key: facts for key, facts in found.items() if isinstance(facts, bytes)}
            cache.put(readable)
            known |= readable
            for file, key in zip(batch, keys, strict=True):
                if key in known:
                    pictures.append(Picture(file, key, *json.loads(known[key])))
                else:
                    pictures.append(None)
                    notes.skip(str(found[key]), [file])
            progress.update(len(batch))
    return pictures


def picture_samples(pictures: Sequence[Picture], ids: np.ndarray) -> Samples:
    digests = np.array([picture.digest for picture in pictures], np.int64)
    return Samples(ids, [Column("", "images", objects(pictures))], digests)


def _file_digest(file: Path) -> int:
    try:
        return digest(file.read_bytes())
    except OSError:
        return 0


def _facts(file: Path) -> bytes | str:
    """The last fields of its `Picture` as JSON, or else the kind of fault."""
    try:
        with Image.open(file, formats=FORMATS) as image:
            size, is_grey = image.size, image.mode != "P" and Image.getmodebase(image.mode) == "L"
            image.draft(None, (1, 1))
            values = _deep_values(image, file)
            image.load()
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        return "images that are missing or cannot be opened"
    except Image.DecompressionBombError:
        return "images with too many pixels to decode safely"
    except Exception:  # Damaged files raise nearly anything.
        return "damaged images"
    extremes = None if values is None else [float(values.min()), float(values.max())]
    return json.dumps([size, is_grey, extremes]).encode()


def shared_levels(pictures: Iterable[Picture]) -> Levels | None:
    """One scale for all images of more than 8 bits, so that a brighter file stays brighter."""
    extremes = [picture.extremes for picture in pictures if picture.extremes]
    if not extremes:
        return None
    return levels_for(min(low for low, _ in extremes), max(high for _, high in extremes))


def levels_for(low: float, high: float) -> Levels:
    """Black and white for values in this range: 0 and 4095 for a camera of 12 bits.

    They are rounded outwards to powers of two, so that a few more files seldom change them.
    """
    black = -(2.0 ** math.ceil(math.log2(-low))) if low < 0 else 0.0
    if high <= 0:
        return [black, 0.0 if black else 1.0]
    if high > 128:
        return [black, 2.0 ** math.ceil(math.log2(high + 1)) - 1]
    return [black, 2.0 ** math.ceil(math.log2(high))]


def to_bytes(values: np.ndarray, levels: Levels) -> np.ndarray:
    black, white = levels
    return ((values - black) * (255 / (white - black))).clip(0, 255).round().astype(np.uint8)


def open_image(file: Path, levels: Levels | None, side: int) -> Image.Image:
    """The image upright, in 8 bits and on white, with enough pixels to be scaled to `side`.

    Without `levels`, a deeper image is taken to fill the range that its type usually has.
    """
    with reading(file), Image.open(file, formats=FORMATS) as opened:
        opened.draft(None, (2 * side, 2 * side))
        image: Image.Image = opened
        if (levels or opened.mode[0] in "IF") and (
            values := _deep_values(opened, file)
        ) is not None:
            usual = () if opened.mode.startswith("I;") else (1, 255)
            white = next((white for white in usual if values.max() <= white), 65535)
            image = Image.fromarray(to_bytes(values, levels or (0, white)))
            image.getexif().update(opened.getexif())
        image = ImageOps.exif_transpose(image)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image


def _deep_values(image: Image.Image, file: Path) -> np.ndarray | None:
    """The pixels of a newly opened image as floats, if it has more than 8 bits."""
    if image.mode[0] in "IF":
        return np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    tiles = getattr(image, "tile", [])
    if image.mode != "RGB" or not tiles or "RGB;16" not in str(tiles[0].args):
        return None
    # Pillow keeps only the high byte of 16-bit colour. The opposite byte order gives the low one.
    with Image.open(file, formats=FORMATS) as again:
        again.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in again.tile]
        return np.asarray(image, dtype=np.float32) * 256 + np.asarray(again)


def _other_byte_order(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return (_other_byte_order(arguments[0]), *arguments[1:])
    return "RGB;16L" if arguments == "RGB;16B" else "RGB;16B"
