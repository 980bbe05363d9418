"""The block sizes, warps and pipeline stages of every kernel. `make gpu-sweep` times alternatives.

One table serves all GPUs, from sm_80 to sm_120: each entry fits in sm_86's 99 KB of shared memory.
Nothing may be chosen by the batch size, which would recompile.
"""

import torch

from ndsgd_kernels.backends.triton.launch import power_of_two

Tile = dict[str, int]

SMALLEST_BLOCK = 16  # of a tensor-core product
LOAD_COST = 32  # of an operand's element in multiplications: an estimate, which timing overrules
# Without a stated limit, ptxas may spill a few registers to reach the next step of occupancy.
NO_SPILLS = {"maxnreg": 255}
NEARLY_ALL = {"maxnreg": 248}  # allowed all 255, these spill 8 to 16 bytes on sm_80 or sm_120


def _tile(warps: int, stages: int = 1, **blocks: int) -> Tile:
    return {**blocks, "num_warps": warps, "num_stages": stages}


TILES: dict[str, Tile] = {
    "squares.wide": _tile(8, ROWS=1, COLUMNS=8192),
    "squares.narrow": _tile(4, ROWS=16, COLUMNS=256),
    "norms": _tile(4, ROWS=4, COLUMNS=512),
    "sum.wide": _tile(4, ROWS=4, COLUMNS=1024),
    "sum.narrow": _tile(4, ROWS=64, COLUMNS=64),
    "noise": _tile(4, BLOCKS=8),
    "row_products": _tile(4, ROWS=4, COLUMNS=1024),
    "gram.16": _tile(8, 3, ROWS=128, DEPTH=64) | NEARLY_ALL,
    "gram.16.small": _tile(4, 3, ROWS=64, DEPTH=64) | NO_SPILLS,
    "gram.32": _tile(4, 3, ROWS=64, DEPTH=16) | NO_SPILLS,
    "gram.64": _tile(4, 2, ROWS=32, DEPTH=16),
    "products.16": _tile(8, 3, ROWS=128, COLUMNS=128, DEPTH=64) | NO_SPILLS,
    "products.16.small": _tile(4, 3, ROWS=64, COLUMNS=64, DEPTH=64) | NO_SPILLS,
    "products.32": _tile(4, 3, ROWS=64, COLUMNS=64, DEPTH=16) | NO_SPILLS,
    "products.64": _tile(4, 2, ROWS=32, COLUMNS=32, DEPTH=16),
    "products.unaligned": _tile(8, 2, ROWS=64, COLUMNS=64, DEPTH=16) | NO_SPILLS,
    "products.depthwise": _tile(8, ROWS=16, COLUMNS=32, DEPTH=8) | NO_SPILLS,
    "outer.16": _tile(8, 3, ROWS=128, COLUMNS=128, DEPTH=64),
    "outer.16.small": _tile(4, 3, ROWS=64, COLUMNS=64, DEPTH=64),
    "outer.32": _tile(4, 3, ROWS=64, COLUMNS=64, DEPTH=32),
    "outer.64": _tile(4, 2, ROWS=32, COLUMNS=32, DEPTH=16) | NO_SPILLS,
    "copy": _tile(4, ROWS=64, COLUMNS=64),
    "affine.channels_last": _tile(8, ROWS=128, COLUMNS=32),
    "affine.channels_first": _tile(4, ROWS=256, COLUMNS=8),
    "embedding": _tile(4, ROWS=32, COLUMNS=64) | NO_SPILLS,
    "pack": _tile(4, ROWS=32, COLUMNS=64),
    "filter.narrow": _tile(4, 3, ROWS=64, COLUMNS=128, DEPTH=64),
    "filter.wide": _tile(8, 3, ROWS=128, COLUMNS=128, DEPTH=64) | NEARLY_ALL,
    "threshold": _tile(4, ELEMENTS=2048),
    "select.32": _tile(4, ROWS=4, COLUMNS=32, DEPTH=32) | NO_SPILLS,
    "select.64": _tile(8, ROWS=4, COLUMNS=32, DEPTH=16) | NO_SPILLS,
    "search_backward": _tile(4, ROWS=16, COLUMNS=64),
}


def fitted(name: str, **extents: int) -> Tile:
    """The named tile, with blocks cut down to the extents that they have to cover."""
    tile = TILES[name].copy()
    for block, extent in extents.items():
        if extent < tile[block]:
            tile[block] = min(tile[block], max(SMALLEST_BLOCK, power_of_two(extent)))
    return tile


def filter_tile(width: int) -> Tile:
    """Narrow rows leave little to multiply, so several small programs share a processor."""
    return fitted("filter.wide" if width > 128 else "filter.narrow", DEPTH=width)


def for_dtype(name: str, dtype: torch.dtype) -> str:
    return f"{name}.{8 * dtype.itemsize}"


def with_small(name: str) -> list[str]:
    """The named tile, after its smaller alternative if it has one."""
    return [each for each in (f"{name}.small", name) if each in TILES]


def tile_cost(rows: int, columns: int) -> int:
    """Of one step in depth, counted in multiplications."""
    return rows * columns + LOAD_COST * (rows + columns)
