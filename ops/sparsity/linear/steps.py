"""What a group of warps does with one stage, for each kind of weight."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ops.backend.codegen.bit_ops import Word
from ops.backend.codegen.hopper import Sums, descriptor, read_shared, swizzle
from ops.backend.runtime.tma_tiles import TmaTile
from ops.sparsity.linear.tiling import STRIP

TmaTiles = dict[str, TmaTile]
Stage = dict[str, Word]

# The positions of a strip's 64 inputs, in bytes.
_POSITIONS = 512
# Every valid word of positions is at least this. The tensor cores fault on the zeros read outside a matrix.
_LEAST_POSITIONS = 0x44444444
# For each dtype: its name in PTX, the bits of the number whose last place is 1, and those of 1.
_FLOATS = {torch.float16: ("f16x2", 0x6400, 0x3C00), torch.bfloat16: ("bf16x2", 0x4300, 0x3F80)}


class ThreadCoords(NamedTuple):
    """A thread's place in its block."""

    warp: Word
    lane: Word

    @property
    def strip(self) -> Word:
        return self.warp >> 2

    @property
    def row(self) -> Word:
        """The first of its two outputs in the strip."""
        return (self.warp & 3) * 16 + (self.lane >> 2)

    @property
    def quarter(self) -> Word:
        return self.lane & 3


def semi(
    dtype: torch.dtype, tma_tiles: TmaTiles, stage: Stage, coords: ThreadCoords, sums: Sums, partial: Sums
) -> None:
    count = tma_tiles["x"].row_bytes // 128
    positions = [_for_16_bits(_positions(tma_tiles, stage, coords, piece), coords) for piece in range(count)]
    _multiply(dtype, tma_tiles, stage, coords, sums, [(word, half) for word in positions for half in (0, 1)])


def int8(
    dtype: torch.dtype, tma_tiles: TmaTiles, stage: Stage, coords: ThreadCoords, sums: Sums, partial: Sums
) -> None:
    count = tma_tiles["x"].row_bytes // 64
    positions = [_for_8_bits(_positions(tma_tiles, stage, coords, piece), coords) for piece in range(count)]
    _multiply(torch.int8, tma_tiles, stage, coords, sums, [(word, 0) for word in positions])


def int4(
    dtype: torch.dtype, tma_tiles: TmaTiles, stage: Stage, coords: ThreadCoords, sums: Sums, partial: Sums
) -> None:
    """The codes become small integers in registers. A scale applies to the sums of its run, in float32."""
    weights, scales = tma_tiles["weights"], tma_tiles["scales"]
    count, x = weights.row_bytes // 16, _descriptors(tma_tiles["x"], stage["x"], 64)
    rows = [swizzle(weights, coords.strip * STRIP + coords.row + lower) for lower in (0, 8)]
    run = min(2 * count // scales.rows, 4)  # products between waits, which bounds the registers
    operands: list[tuple[list[Word], tuple[Word, int]]] = []
    for first in range(0, 2 * count, run):
        for piece in range(len(operands) // 2, (first + run + 1) // 2):
            upper, lower = (
                read_shared(stage["weights"] + (row ^ weights.offset(16 * piece)), 4) for row in rows
            )
            pairs = [
                _decoded(word, dtype, coords) for both in zip(upper, lower, strict=True) for word in both
            ]
            positions = _for_16_bits(_positions(tma_tiles, stage, coords, piece), coords)
            operands += [(pairs[:4], (positions, 0)), (pairs[4:], (positions, 1))]
        start = stage["scales"] + first * scales.rows // (2 * count) * scales.row_bytes
        factors = [
            read_shared(start + (coords.strip * STRIP + coords.row + lower) * 4, 1)[0] for lower in (0, 8)
        ]
        partial.begin()
        for step in range(first, first + run):
            partial.multiply(dtype, operands[step][0], x[step], operands[step][1], adds=step > first)
        partial.finish()
        sums.add_scaled(partial, factors)


def block(
    dtype: torch.dtype, tma_tiles: TmaTiles, stage: Stage, coords: ThreadCoords, sums: Sums, partial: Sums
) -> None:
    weights = tma_tiles["weights"]
    sums.begin()
    for step, right in enumerate(_descriptors(tma_tiles["x"], stage["x"], 32)):
        sums.multiply(dtype, [descriptor(weights, stage["weights"], 16 * step * weights.width)], right)
    sums.finish()


STEPS: dict[str, Callable[..., None]] = {"semi": semi, "int8": int8, "int4": int4, "block": block}


def _multiply(
    dtype: torch.dtype,
    tma_tiles: TmaTiles,
    stage: Stage,
    coords: ThreadCoords,
    sums: Sums,
    positions: list[tuple[Word, int]],
) -> None:
    weights = tma_tiles["weights"]
    lefts = _descriptors(weights, stage["weights"] + coords.strip * STRIP * weights.width, 32)
    sums.begin()
    for left, right, own in zip(lefts, _descriptors(tma_tiles["x"], stage["x"], 64), positions, strict=True):
        sums.multiply(dtype, [left], right, own)
    sums.finish()


def _descriptors(tma_tile: TmaTile, address: Word, step: int) -> list[Word]:
    return [
        descriptor(tma_tile, address, tma_tile.offset(byte)) for byte in range(0, tma_tile.row_bytes, step)
    ]


def _positions(tma_tiles: TmaTiles, stage: Stage, coords: ThreadCoords, piece: int) -> list[Word]:
    """Of the thread's two outputs, for the half of 64 inputs that `quarter >> 1` names.

    Byte `2 * (g % 4) + g // 4` is of group `g`, with the first output in its low nibble.
    """
    tma_tile = tma_tiles["positions"]
    own = (
        coords.strip * tma_tile.width
        + (coords.lane & 2) * 128
        + (coords.warp & 3) * 64
        + (coords.lane >> 2) * 8
    )
    return read_shared(stage["positions"] + own + tma_tile.offset(piece * _POSITIONS), 2)


def _for_16_bits(stored: list[Word], coords: ThreadCoords) -> Word:
    """The tensor cores want four groups of the first output, and then the same four of the second."""
    word = stored[0].bytes_with(stored[1], (coords.lane & 1) * 0x1111 + 0x6240)
    swapped = (word ^ word >> 12) & 0xF0F0
    return (word ^ swapped * 0x1001).ptx("max.u32", _LEAST_POSITIONS)


def _for_8_bits(stored: list[Word], coords: ThreadCoords) -> Word:
    """They want all eight groups of one output."""
    even, odd = (stored[0].bytes_with(stored[1], selector) for selector in (0x5140, 0x7362))
    shift = (coords.lane & 1) * 4
    return (even >> shift & 0x0F0F0F0F | odd << (shift ^ 4) & 0xF0F0F0F0).ptx("max.u32", _LEAST_POSITIONS)


def _decoded(word: Word, dtype: torch.dtype, coords: ThreadCoords) -> Word:
    """The two signed codes in the thread's byte, exactly."""
    name, base, one = _FLOATS[dtype]
    raised = word.bytes_with(0, coords.quarter + 0x4440) * 0x1001 & 0x000F000F | base * 0x10001
    return raised.ptx(
        f"fma.rn.{name}", word.constant(one * 0x10001), word.constant((0x8000 | base + 8) * 0x10001)
    )
