"""The tiles that Hopper's copy engine (TMA) fetches, and their shared memory. The host's side of `hopper`."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ops.backend.runtime import driver

CAPABILITY = (9, 0)
# Of a multiprocessor, and what the driver keeps of it for each block.
SHARED_BYTES, RESERVED_BYTES = 228 * 1024, 1024
# Matrices' addresses and pitches are multiples of this.
ALIGNMENT = 16
MOST_MAPS = 4096
_BARRIERS_BYTES = 16


class TmaTile(NamedTuple):
    """What a stage holds of one matrix: boxes that stood side by side, one after another.

    What lies outside the matrix reads as zero. The tensor cores read swizzled TMA tiles, or a single row.
    """

    rows: int
    row_bytes: int
    swizzled: bool = True
    sharers: int = 1  # blocks of a cluster that want the same tma_tile, of which each fetches a share for all
    is_read_once: bool = False  # so it leaves L2 first, and pushes out nothing that must be written back

    @property
    def width(self) -> int:
        """Of a box, in bytes."""
        return min(self.row_bytes, 128 if self.swizzled else 2048)

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    @property
    def unit(self) -> int:
        """The bytes of the copy engine's element. A box has at most 256 on a side."""
        return 1 if self.swizzled else 8

    def offset(self, byte: int) -> int:
        """Of that byte of the first row, but for the swizzle."""
        return byte // self.width * self.rows * self.width + byte % self.width


@functools.lru_cache(MOST_MAPS)
def tensor_map(device: int, tma_tile: TmaTile, address: int, rows: int, row_bytes: int, pitch: int) -> bytes:
    """The argument by which a kernel fetches such tiles of a matrix. It holds none of the matrix's values."""
    unit, swizzle = tma_tile.unit, tma_tile.width if tma_tile.swizzled else 0
    box = tma_tile.width // unit, tma_tile.rows // tma_tile.sharers
    fetch = 128 if tma_tile.is_read_once else 256
    return driver.tensor_map(device, address, (row_bytes // unit, rows), pitch, box, unit, swizzle, fetch)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and not torch.version.hip
        and torch.cuda.get_device_capability(device) == CAPABILITY
    )


def stages_that_fit(tma_tiles: Sequence[TmaTile], resident: int, other_bytes: int) -> int:
    return (SHARED_BYTES // resident - RESERVED_BYTES - other_bytes) // pool_bytes(tma_tiles, 1)


def pool_bytes(tma_tiles: Sequence[TmaTile], stages: int) -> int:
    return stages * (sum(tma_tile.size for tma_tile in tma_tiles) + _BARRIERS_BYTES)
