"""What a person needs to see of a sample to judge its label."""

import math

from PIL import Image, ImageOps

from ndsgd_kernels.train.data import Source
from ndsgd_kernels.train.data.cells import DATE_FORMATS, to_date
from ndsgd_kernels.train.data.samples import Column
from ndsgd_kernels.train.encoding.pixels import as_image, levels_of

SIDE = 128


class Previews:
    def __init__(self, source: Source) -> None:
        columns = source.samples.columns
        self._pictures = next((c.values for c in columns if c.medium == "images"), None)
        self._levels = None if self._pictures is None else levels_of(self._pictures)
        self._written = [column for column in columns if column.kind not in ("array", "images")]

    def image(self, row: int) -> Image.Image | None:
        """At most 128 pixels a side."""
        if self._pictures is None:
            return None
        image = as_image(self._pictures[row], self._levels, SIDE).convert("RGB")
        return ImageOps.contain(image, (SIDE, SIDE)) if max(image.size) > SIDE else image

    def text(self, row: int, most: int) -> str:
        """The text, or the cells of a table's row, cut to `most` letters."""
        is_named = len(self._written) > 1
        # No more of a wide table could fit.
        cells = [f"{c.name}: " * is_named + _cell(c, row, most) for c in self._written[: most // 6]]
        text = " · ".join(cells)
        return text if len(text) <= most else text[: most - 1] + "…"


def _cell(column: Column, row: int, most: int) -> str:
    value = column.values[row]
    if column.kind != "number":
        return " ".join(value[: 4 * most].split())
    if math.isnan(value):
        return ""
    return to_date(value) if column.spelling in DATE_FORMATS else f"{value:.10g}"
