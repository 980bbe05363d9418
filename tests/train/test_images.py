import base64
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from ndsgd_kernels.train.data.images import survey
from ndsgd_kernels.train.data.samples import Notes, objects
from ndsgd_kernels.train.encoding.pixels import levels_of, read_pixels
from tests.train.files import put

# 16 × 16 pixels of the grey 100.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAXxtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAACJpbG9jAAAAAERAAAEAAQAAAAABoAABAAAAAAAAAC4AAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABo"
    "dmMxAAAAAA5waXRtAAAAAAABAAAA/GlwcnAAAADcaXBjbwAAAHVodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEA"
    "GEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQApQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbqrprm4CGgwIAAAAyAAAAD"
    "AIRiAAEABkQBwXPBiQAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAAChjbGFwAAAAEAAAAAEA"
    "AAAQAAAAAf///9AAAAAC////0AAAAAIAAAAQcGl4aQAAAAADCAgIAAAAGGlwbWEAAAAAAAAAAQABBYECAwWEAAAANm1k"
    "YXQAAAAqKAGvBjITHaCJvT+m/Mhb5gFhKvegY8fJabXme6BfetY27APIH3SeaD7L"
)


def pixels(files, mode="L", size=(1, 1), shared=True):
    pictures = objects(survey(files, Notes()))
    return read_pixels(pictures, mode, size, levels_of(pictures) if shared else None)


def deep_colour_png(values):
    def chunk(kind, content):
        checksum = struct.pack(">I", zlib.crc32(kind + content))
        return struct.pack(">I", len(content)) + kind + content + checksum

    header = chunk(b"IHDR", struct.pack(">2I5B", len(values), 1, 16, 2, 0, 0, 0))
    row = zlib.compress(b"\0" + values.repeat(3).astype(">u2").tobytes())
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", row) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("suffix", "image", "grey"),
    [
        ("png", Image.new("L", (3, 9), 100), 100),
        ("png", Image.new("1", (4, 4), 1), 255),
        ("png", Image.new("I;16", (4, 4), 100 * 257), 100),
        ("png", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), 255),
        ("gif", Image.new("RGB", (4, 4), (51, 51, 51)).convert("P"), 51),
        ("tif", Image.new("CMYK", (4, 4), (0, 0, 0, 155)), 100),
        ("tif", Image.new("F", (4, 4), 0.2), 51),
        ("heic", HEIC, 100),
    ],
    ids=range(8),
)
def test_every_mode_keeps_its_brightness(tmp_path, suffix, image, grey):
    x = pixels([put(tmp_path / f"a.{suffix}", image)], "RGB", (5, 4), shared=False)
    assert torch.equal(x, torch.full((1, 3, 4, 5), grey, dtype=torch.uint8))


@pytest.mark.parametrize("peak", [255, 4095, 65535])
@pytest.mark.parametrize("colour", [False, True])
def test_deep_images_keep_all_256_levels(tmp_path, peak, colour):
    ramp = np.linspace(0, peak, 256).round().astype(np.uint16)
    content = deep_colour_png(ramp) if colour else Image.fromarray(ramp[None])
    file = put(tmp_path / ("a.png" if colour else "a.tif"), content)
    assert pixels([file], size=(256, 1)).flatten().tolist() == list(range(256))


@pytest.mark.parametrize(
    ("suffix", "mode", "values", "greys"),
    [
        ("tif", "F", (250, 260), [125, 130]),
        ("pgm", "I;16", (200, 300), [100, 150]),
        ("tif", "F", (-1000, 1000), [3, 252]),
        ("tif", "F", (0.001, 0.003), [65, 196]),
    ],
)
def test_deep_images_share_one_scale(tmp_path, suffix, mode, values, greys):
    files = [
        put(tmp_path / f"{n}.{suffix}", Image.new(mode, (2, 2), v)) for n, v in enumerate(values)
    ]
    assert pixels(files).flatten().tolist() == greys


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_photo_is_turned_upright(tmp_path, suffix, dtype):
    image = Image.fromarray(np.array([[0, 255]], dtype=dtype))
    exif = image.getexif()
    exif[0x0112] = 6
    image.save(tmp_path / f"a.{suffix}", exif=exif)
    assert pixels([tmp_path / f"a.{suffix}"], size=(1, 2)).tolist() == [[[[0], [255]]]]
