"""How the Hopper kernel divides a layer's work."""

import functools
from typing import NamedTuple

import torch

from ops import tuned
from ops.backend.runtime.tma_tiles import TmaTile

# The outputs of one group of four warps.
STRIP = 64
_BITS = {"semi": 16, "int8": 8, "int4": 4}
SPLITS = 1, 2, 4
# What a block may hold of a row that it quantises. More would leave it too few stages.
CODES = 1 << 14, 1 << 15


class Tile(NamedTuple):
    """What a tuner asks of a `Tiling`. A 0 leaves the choice to the rules."""

    tile_rows: int = 0
    strips: int = 0
    split: int = 0


class Tiling(NamedTuple):
    rows: int  # of the input, in a block's tile
    strips: int
    depth: int  # inputs in a stage
    resident: int  # blocks on a multiprocessor
    cluster: int = 1  # blocks that share the input's rows
    split: int = 1  # blocks that share a tile, and each take a part of its inputs
    # If not 0, each block quantises an int8 layer's only row, which has at most so many inputs.
    codes: int = 0

    @property
    def is_small(self) -> bool:
        """Whether it is for few rows, where a layer's time is that of reading its weight once."""
        return self.strips == 1 and self.rows <= 64


# With what a tile costs its multiprocessor, in nanoseconds for each input. Fitted on an H100, to
# `shape=large` and `shape=models`.
TILINGS = {
    "semi": {
        Tiling(16, 1, 256, 2): 0.9,
        Tiling(64, 1, 256, 1): 2.0,
        Tiling(64, 2, 128, 1): 3.5,
        Tiling(128, 2, 128, 1): 5.4,
        Tiling(128, 3, 128, 1): 6.7,
        Tiling(256, 2, 64, 1, 2): 8.7,
    },
    "int8": {
        Tiling(16, 1, 512, 2): 0.76,
        Tiling(64, 1, 512, 1): 1.45,
        Tiling(64, 2, 256, 1): 2.3,
        Tiling(128, 3, 256, 1): 3.6,
        Tiling(256, 2, 128, 1, 2): 4.55,
    },
    "int4": {
        Tiling(8, 1, 256, 4): 1.15,
        Tiling(16, 1, 512, 2): 1.2,
        Tiling(64, 1, 256, 1): 1.95,
        Tiling(64, 2, 256, 1): 3.05,
        Tiling(64, 3, 256, 1): 3.9,
        Tiling(128, 2, 128, 1): 4.9,
        Tiling(256, 2, 128, 1, 2): 7.8,
    },
    "block": {
        Tiling(16, 1, 64, 3): 0.48,
        Tiling(64, 1, 64, 3): 0.8,
        Tiling(128, 1, 64, 3): 1.62,
        Tiling(256, 1, 64, 2): 2.77,
    },
}


def tuned_tile(
    kind: str, size: int, rows: int, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> Tile:
    """What was tuned for this hardware and much this layer."""
    exact = {"out_features": shape[0], "in_features": shape[1]}
    exact |= {"block": {"blocksize": size}, "int4": {"group_size": size}}.get(kind, {})
    found = tuned.for_library("sparse_linear", [kind], device, dtype, exact, {"rows": rows}, within=1.5)
    return Tile(*(found.get(name, 0) for name in Tile._fields))


def tiling_for(
    kind: str, size: int, rows: int, shape: tuple[int, int], multiprocessors: int, asked: Tile
) -> Tiling:
    """The one that is `asked`, or else the one that should take least."""

    def tiles(tiling: Tiling) -> int:
        return tiles_in(tiling, strip_of(kind, size), rows, shape[0])

    def split(tiling: Tiling) -> int:
        if not tiling.is_small:
            return 1
        most = min(multiprocessors // tiles(tiling), shape[1] // (2 * tiling.depth)) * (kind != "block")
        return asked.split or max(one for one in SPLITS if one <= max(most, 1))

    def duration(tiling: Tiling) -> float:
        return -(-tiles(tiling) // multiprocessors) * TILINGS[kind][tiling] / split(tiling)

    # A stage has whole runs of one scale, or lies within one.
    usable = (one for one in TILINGS[kind] if kind != "int4" or not (size % one.depth and one.depth % size))
    best = min(usable, key=lambda tiling: (tiling[:2] != asked[:2], duration(tiling)))
    best = best._replace(split=split(best))
    if kind == "int8" and rows == 1 and best.is_small and shape[1] <= max(CODES):
        return best._replace(rows=8, codes=min(one for one in CODES if one >= shape[1]))
    return best._replace(depth=min(size, STRIP)) if kind == "block" else best


def tiles_in(tiling: Tiling, strip: int, rows: int, outputs: int) -> int:
    """Each block of a cluster has one, even if it lies outside."""
    return -(-rows // tiling.rows) * -(-outputs // (strip * tiling.strips * tiling.cluster)) * tiling.cluster


def takes(kind: str, size: int) -> bool:
    """Whether the kernel has a form for blocks, or groups, of that size."""
    if kind == "block":
        return size in (16, 32) or not size % STRIP
    return kind != "int4" or size in (32, 64, 128) or not size % 256


def restores(rows: int) -> bool:
    """Whether an int4 tile of so many rows multiplies by weights that are rounded to the layer's dtype."""
    return rows > 64


def strip_of(kind: str, size: int) -> int:
    """A smaller block fills only part of the tensor cores' rows."""
    return min(size, STRIP) if kind == "block" else STRIP


def tma_tiles_of(kind: str, size: int, tiling: Tiling) -> dict[str, TmaTile]:
    """In the order of the kernel's tensor maps. A block that has its own `codes` does not fetch `x`."""
    rows, strips, depth, _, cluster, _, codes = tiling
    x = TmaTile(rows, depth * (1 if kind == "int8" else 2), not codes, cluster)
    of_weight = functools.partial(TmaTile, is_read_once=tiling.is_small)
    if kind == "block":
        return {"weights": of_weight(depth, 2 * STRIP), "x": x}
    tma_tiles = {
        "weights": of_weight(STRIP * strips, depth * _BITS[kind] // 16),
        "x": x,
        "positions": of_weight(strips, STRIP * depth // 8, swizzled=False),
    }
    if kind == "int4":
        tma_tiles["scales"] = of_weight(max(depth // size, 1), 4 * STRIP * strips, swizzled=False)
    return tma_tiles
