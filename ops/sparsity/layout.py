"""Where the bits of a 2:4 matrix lie, on every device. Both of its sides are padded to a multiple of `SIDE`.

A group is four neighbours in a row. A mask has a word for each group of columns in each eight rows: nibble
`k` has a bit for each kept element of row `k`. The compressed form is cuSPARSELt's on Hopper: two values for
each group, row-major, and then a nibble for each group that holds their two positions.
"""

from typing import Any, NamedTuple

SIDE = 64
_NIBBLES = 0x11111111


class Rule(NamedTuple):
    """How the cells of a 4x4 tile are chosen."""

    order: str  # "greedy", "causal" or "rows"
    absolute: bool


ALGORITHMS = {
    "": Rule("greedy", False),
    "largest_values_greedy": Rule("greedy", False),
    "largest_abs_values_greedy": Rule("greedy", True),
    "causal1122": Rule("causal", False),
    "largest_notranspose": Rule("rows", False),
    "largest_abs_notranspose": Rule("rows", True),
}


def padded(side: int) -> int:
    return (side + SIDE - 1) & -SIDE


def compressed_length(rows: int, cols: int) -> int:
    """In 16-bit elements."""
    return padded(rows) * padded(cols) // 16 * 9


def values_in(length: int) -> int:
    """How many elements of a compressed matrix are values. They come first."""
    return length // 9 * 8


def nibble_at(row: int, group: int, cols: int) -> int:
    """The number of a group's nibble. `cols` is padded."""
    block = (row >> 6) * (cols >> 6) + (group >> 4)
    down = (row & 48) << 3 | (row & 7) << 4 | (row & 8) >> 3
    return block << 10 | down | (group & 8) << 6 | (group & 3) << 2 | (group & 4) >> 1


def positions(mask: Any) -> Any:
    """For each nibble of a mask, `first + 4 * second`. A group with a place to spare names a pruned one."""
    first, second, last = mask, mask >> 1, mask >> 3
    both, neither = first & second, ~(first | second)
    low = (second & ~first & _NIBBLES) | (neither & _NIBBLES) << 1
    return low | ((both | neither | last) & _NIBBLES) << 2 | (~both & _NIBBLES) << 3
