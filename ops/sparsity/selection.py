"""Chooses the cells of a 4x4 tile, without a branch, on the CPU and on CUDA.

A cell's key is its rank above a tag of `TAG_BITS`. The tag has a bit for the cell's row and one for its
column, placed so that the lower index wins a tie, and below them the cell's bit in the mask, plus 16.
"""

import functools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import uint32
from numba.extending import intrinsic

from ops.backend.codegen.bit_ops import Word

TAG_BITS = 13
_FIRST_ROW, _FIRST_COLUMN = 1 << 12, 1 << 8
_ROWS, _COLUMNS = 15 << 9, 15 << 5


def tag(cell: int) -> int:
    return _FIRST_ROW >> (cell >> 2) | _FIRST_COLUMN >> (cell & 3) | 16 | cell


def chosen(keys: list[Word], order: str) -> Word:
    """The mask, in bits 16 to 31. Bit 0 is rubbish.

    Cells are visited in turn, and each is kept unless its row or its column is full.
    """
    runs = [keys] if order == "greedy" else [keys[first : first + 4] for first in range(0, 16, 4)]
    lines = _ROWS if order == "rows" else _ROWS | _COLUMNS
    full = mask = zero = keys[0].constant(0)
    begun = zero | (_FIRST_ROW | _FIRST_ROW >> 1) * (order == "causal")  # those rows keep one cell
    for place, key in enumerate(key for run in runs for key in _descending(run)):
        kept = key if place < 2 and order != "causal" else key.unless(full & key)
        full, begun = full | begun & kept, begun | kept & lines
        mask |= zero.constant(1) << (kept & 31)
    return mask


@functools.cache
def tile_mask(order: str) -> Any:
    """`chosen`, in the low 16 bits, as a kernel's function of a pointer to keys and the step between them."""

    @intrinsic
    def call(_: Any, keys: Any, step: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            places = [builder.mul(args[1], args[1].type(cell)) for cell in range(16)]
            words = [Word(builder, builder.load(builder.gep(args[0], [place]))) for place in places]
            return builder.trunc((chosen(words, order) >> 16).value, ir.IntType(32))

        return uint32(keys, step), generate

    return call


def _descending(keys: list[Word]) -> list[Word]:
    keys = list(keys)
    for first, second in _network(len(keys)):
        keys[first], keys[second] = keys[first].sorted_with(keys[second])
    return keys


def _network(count: int) -> Iterator[tuple[int, int]]:
    """The exchanges of Batcher's odd-even merge sort, for a power of two."""
    for run in (1 << power for power in range(count.bit_length() - 1)):
        for gap in (run >> power for power in range(run.bit_length())):
            for first in range(count - gap):
                in_one_merge = first // (2 * run) == (first + gap) // (2 * run)
                if in_one_merge and bool(first & gap) == (gap < run):
                    yield first, first + gap
