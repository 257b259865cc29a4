"""CPU kernels. A thread takes blocks of 64x64. Ranking is one pass, and packing both directions another."""

from typing import Any

import torch
from numba import int64, uint8, uint32
from torch import Tensor

from ops.backend import cpu as backend
from ops.backend.codegen.loops import share, use_widest_vectors
from ops.backend.codegen.memory import advance, local_array
from ops.backend.layout import Definition, Pointer, helper
from ops.sparsity.arithmetic import (
    Factors,
    Forms,
    Grid,
    View,
    expand_group,
    forms_of,
    grid_of,
    key_type,
    nibble_of,
    rank_of,
    records,
    scaled,
    view_of,
)
from ops.sparsity.layout import SIDE, Rule, nibble_at, padded, positions
from ops.sparsity.selection import tag, tile_mask

# Elements that make a thread worth its start.
GRAIN = 1 << 16
AREA, GROUPS = SIDE * SIDE, SIDE // 4
NIBBLES, TILES = AREA // 4, AREA // 16


def choose(x: Tensor, masks: Tensor, rule: Rule) -> None:
    _choose(x.dtype, rule)(_parts(x), *grid_of(masks, x), *view_of(x))


def compress(x: Tensor, masks: Tensor, rule: Rule | None, plain: Tensor, transposed: Tensor | None) -> None:
    """With a rule it writes `masks`, and without one it reads them."""
    if rule:
        choose(x, masks, rule)
    _compress()(_parts(x), *grid_of(masks, x), *view_of(x), *forms_of(plain, transposed))


def apply(x: Tensor, masks: Tensor, output: Tensor, factors: tuple[float, float]) -> None:
    _apply(x.dtype)(_parts(x), *grid_of(masks, x), *view_of(x), *view_of(output), *factors)


def expand(plain: Tensor, output: Tensor) -> None:
    _expand()(_parts(output), 0, *output.shape, *forms_of(plain, None), *view_of(output))


def fuses(x: Tensor) -> bool:
    return False


def _parts(x: Tensor) -> int:
    return backend.count_parts(x.numel(), GRAIN)


@helper
def _blocks(grid: Grid, part: int, parts: int) -> Any:
    return range(*share(padded(grid.rows) * padded(grid.cols) // AREA, part, parts))


@helper
def _corner(grid: Grid, block: int) -> tuple[int, int, int, int]:
    """A block's first row and column, and how many of each the matrix has."""
    down, across = divmod(block, padded(grid.cols) // SIDE)
    top, left = down * SIDE, across * SIDE
    return top, left, min(SIDE, grid.rows - top), min(SIDE, grid.cols - left)


@backend.kernel
def _choose(dtype: torch.dtype, rule: Rule) -> Definition:
    (key, shift), mask_of, absolute = key_type(dtype), tile_mask(rule.order), int(rule.absolute)

    def body(grid: Grid, x: View, part: int, parts: int) -> None:
        """Keys are laid out by cell, so that the tiles of a strip are the lanes of a vector."""
        use_widest_vectors()
        ranks, keys, tiles = local_array(uint32, AREA), local_array(key, AREA), local_array(uint32, TILES)
        for block in _blocks(grid, part, parts):
            top, left, rows, cols = _corner(grid, block)
            if rows * cols < AREA:
                for place in range(AREA):
                    ranks[place] = 0
            for row in range(rows):
                line = advance(x.at, (top + row) * x.down + left * x.across)
                for col in range(cols):
                    ranks[row * SIDE + col] = rank_of(line[col * x.across], absolute)
            for row in range(SIDE):
                first = 4 * (row & 3)
                for group in range(GROUPS):
                    for col in range(4):
                        rank = int64(ranks[row * SIDE + 4 * group + col])
                        keys[(first + col) * TILES + (row >> 2) * GROUPS + group] = rank << shift | tag(
                            first + col
                        )
            for tile in range(TILES):
                tiles[tile] = mask_of(advance(keys, tile), TILES)
            for strip in range(SIDE // 8):
                words = advance(grid.masks, ((top >> 3) + strip) * (padded(grid.cols) >> 2) + (left >> 2))
                for group in range(GROUPS):
                    words[group] = tiles[32 * strip + group] | tiles[32 * strip + GROUPS + group] << 16

    return Definition(body, records(dtype, Grid, View))


@backend.kernel
def _compress() -> Definition:
    def body(grid: Grid, x: View, forms: Forms, part: int, parts: int) -> None:
        """It moves bits, so it serves both dtypes."""
        values, kept = local_array(x.at, AREA), local_array(uint8, AREA)
        height, width = padded(grid.rows), padded(grid.cols)
        for block in _blocks(grid, part, parts):
            top, left, rows, cols = _corner(grid, block)
            for row in range(SIDE):
                for group in range(GROUPS):
                    nibble = nibble_of(grid, top + row, (left >> 2) + group)
                    for col in range(4):
                        kept[row * SIDE + 4 * group + col] = nibble >> col & 1
                line, count = advance(x.at, (top + row) * x.down + left * x.across), cols * (row < rows)
                for col in range(count):
                    values[row * SIDE + col] = line[col * x.across] * kept[row * SIDE + col]
                for col in range(count, SIDE):
                    values[row * SIDE + col] = 0
            _pack(values, kept, (SIDE, 1), forms.plain, (top, left, height, width))
            if forms.has_transposed:
                _pack(values, kept, (1, SIDE), forms.transposed, (left, top, width, height))

    return Definition(body, records(torch.uint16, Grid, View, Forms))


@helper
def _pack(values: Pointer, kept: Pointer, steps: tuple[int, int], form: Pointer, place: Any) -> None:
    (down, across), (top, left, height, width) = steps, place
    nibbles = local_array(uint8, NIBBLES)
    for row in range(SIDE):
        pairs = advance(form, (top + row) * width + left >> 1)
        for group in range(GROUPS):
            first, mask = row * down + 4 * group * across, 0
            for col in range(4):
                mask |= int64(kept[first + col * across]) << col
            nibbles[nibble_at(row, group, SIDE)] = nibble = positions(mask) & 15
            pairs[2 * group] = values[first + (nibble & 3) * across]
            pairs[2 * group + 1] = values[first + (nibble >> 2) * across]
    words = advance(form, (height * width >> 1) + (nibble_at(top, left >> 2, width) >> 2))
    for word in range(AREA // 16):
        four = advance(nibbles, 4 * word)
        words[word] = four[0] | four[1] << 4 | four[2] << 8 | four[3] << 12


@backend.kernel
def _apply(dtype: torch.dtype) -> Definition:
    def body(grid: Grid, x: View, output: View, factors: Factors, part: int, parts: int) -> None:
        kept, copy = local_array(uint8, SIDE), local_array(x.at, AREA)
        for block in _blocks(grid, part, parts):
            top, left, rows, cols = _corner(grid, block)
            source, down = advance(x.at, top * x.down + left * x.across), x.down
            if x.across != 1:  # a column at a time, since a block's columns may all share one set of L1
                for col in range(cols):
                    for row in range(rows):
                        copy[row * SIDE + col] = source[row * down + col * x.across]
                source, down = copy, SIDE
            for row in range(rows):
                for group in range(GROUPS):
                    nibble = nibble_of(grid, top + row, (left >> 2) + group)
                    for col in range(4):
                        kept[4 * group + col] = nibble >> col & 1
                line = advance(output.at, (top + row) * output.down + left * output.across)
                for col in range(cols):
                    line[col * output.across] = scaled(source, row * down + col, kept[col], factors)

    return Definition(body, records(dtype, Grid, View, View, Factors))


@backend.kernel
def _expand() -> Definition:
    def body(grid: Grid, forms: Forms, output: View, part: int, parts: int) -> None:
        for row in range(*share(grid.rows, part, parts)):
            for group in range(grid.cols + 3 >> 2):
                expand_group(grid, forms, output, row, group)

    return Definition(body, records(torch.uint16, Grid, Forms, View))
