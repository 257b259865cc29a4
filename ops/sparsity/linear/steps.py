"""What a group of warps does with one stage, for each kind of weight."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from ops.backend.codegen.bit_ops import Word, emit, float_bits
from ops.backend.codegen.hopper import Sums, descriptor, read_shared, swizzle
from ops.backend.runtime.tma_tiles import TmaTile
from ops.sparsity.linear.tiling import STRIP, restores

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
    """The codes become floats in registers.

    With few rows they stay small integers, and a scale applies to the sums of its run, in float32. Many rows
    leave no registers for those sums, so the codes become the weights of `to_dense`.
    """
    weights, scales = tma_tiles["weights"], tma_tiles["scales"]
    x = _descriptors(tma_tiles["x"], stage["x"], 64)
    outputs = [coords.strip * STRIP + coords.row + lower for lower in (0, 8)]
    rows, is_restored = [swizzle(weights, one) for one in outputs], restores(tma_tiles["x"].rows)

    @functools.cache
    def piece(number: int) -> tuple[list[tuple[Word, Word]], Word]:
        """Of 64 inputs: the codes of the thread's two outputs, and their positions."""
        upper, lower = (
            read_shared(stage["weights"] + (row ^ weights.offset(16 * number)), 4) for row in rows
        )
        positions = _for_16_bits(_positions(tma_tiles, stage, coords, number), coords)
        return list(zip(upper, lower, strict=True)), positions

    @functools.cache
    def factors(run: int) -> list[Word]:
        return [read_shared(stage["scales"] + run * scales.row_bytes + one * 4, 1)[0] for one in outputs]

    def operands(step: int) -> tuple[list[Word], tuple[Word, int]]:
        (words, positions), half = piece(step // 2), step % 2
        left = [
            _restored(word, factor, dtype, coords) if is_restored else _decoded(word, dtype, coords)
            for both in words[2 * half : 2 * half + 2]
            for word, factor in zip(both, factors(step * scales.rows // len(x)), strict=True)
        ]
        return left, (positions, half)

    # Products between waits, which bounds the registers.
    together = min(len(x) // (1 if is_restored else scales.rows), 2 if tma_tiles["x"].rows > 192 else 4)
    target = sums if is_restored else partial
    for first in range(0, len(x), together):
        queued = {step: operands(step) for step in range(first, first + together)}
        target.begin()
        for step, (left, positions) in queued.items():
            target.multiply(dtype, left, x[step], positions, adds=is_restored or step > first)
        target.finish()
        if not is_restored:
            sums.add_scaled(partial, factors(first * scales.rows // len(x)))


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
    raised = _raised(word.bytes_with(0, coords.quarter + 0x4440) * 0x1001, 0x000F000F, base * 0x10001)
    return raised.ptx(
        f"fma.rn.{name}", word.constant(one * 0x10001), word.constant((0x8000 | base + 8) * 0x10001)
    )


def _restored(word: Word, scale: Word, dtype: torch.dtype, coords: ThreadCoords) -> Word:
    """The two weights in the thread's byte."""
    byte = word.bytes_with(0, coords.quarter + 0x4440)
    low, high = (
        _raised(byte, mask, float_bits(base)).ptx("add.rn.f32", -base - 8).ptx("mul.rn.f32", scale)
        for mask, base in ((0x0F, 2.0**23), (0xF0, 2.0**19))
    )
    return high.ptx(f"cvt.rn.satfinite.{_FLOATS[dtype][0]}.f32", low)


def _raised(word: Word, mask: int, base: int) -> Word:
    """`word & mask | base`, in one instruction where ptxas would take two."""
    return emit(word.builder, f"lop3.b32 $0, $1, {mask}, $2, 0xEA;", word, word.constant(base), results=1)[0]
