"""Images, from files or from an array, as one uint8 tensor of one size."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ndsgd_kernels.train.data.images import (
    Levels,
    Picture,
    levels_for,
    open_image,
    shared_levels,
    to_bytes,
)

LONGEST_SIDE = 64


def fit_pixels(pictures: Sequence[Picture], side: int | None) -> dict[str, Any]:
    """Grey if every image is, at `side`, or else at the median size but no larger than 64."""
    sizes = zip(*(picture.size for picture in pictures), strict=True)
    median = [statistics.median_low(sides) for sides in sizes]
    shrink = min(1, LONGEST_SIDE / max(median))
    size = [side or max(1, round(length * shrink)) for length in median]
    mode = "L" if all(picture.is_grey for picture in pictures) else "RGB"
    return {"kind": "images", "mode": mode, "size": size}


def levels_of(images: np.ndarray) -> Levels | None:
    """Black and white for `Picture`s, or for an array [N, H, W, C]; None if all have 8 bits."""
    if images.dtype == object:
        return shared_levels(images)
    return (
        None if images.dtype == np.uint8 else levels_for(float(images.min()), float(images.max()))
    )


def as_image(image: Picture | np.ndarray, levels: Levels | None, side: int) -> Image.Image:
    if isinstance(image, Picture):
        return open_image(image.path, levels, side)
    pixels = (
        image if image.dtype == np.uint8 and not levels else to_bytes(image, levels or (0, 255))
    )
    return Image.fromarray(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0])


def read_pixels(
    images: np.ndarray, mode: str, size: Sequence[int], levels: Levels | None
) -> Tensor:
    """[N, C, H, W], stored channels last. `size` is the width and the height."""
    width, height = size
    pixels = np.empty((len(images), height, width, len(mode)), np.uint8)

    def read(place: int) -> None:
        image = as_image(images[place], levels, max(size))
        pixels[place] = np.atleast_3d(np.asarray(image.convert(mode).resize((width, height))))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(read, range(len(images))))
    return torch.from_numpy(pixels).movedim(-1, 1)
