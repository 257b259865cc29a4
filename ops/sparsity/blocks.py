"""An 8x8 block of 16-bit floats in one CUDA thread's registers.

A block is eight rows of four words. Its masks are two words, one for each group of columns.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ops.backend.codegen.bit_ops import Word
from ops.backend.codegen.staging import Memory
from ops.backend.layout import BFLOAT16_BITS
from ops.sparsity.layout import Rule, positions
from ops.sparsity.selection import chosen, tag

Block: TypeAlias = list[list[Word]]
Masks: TypeAlias = Sequence[Word]

# Byte selectors: the low halves of two words, and their high halves.
_HALVES = 0x5410, 0x7632
# A minimax fit of log2 of the normal distribution's tail beyond t, in powers of t. The tail is within 4e-6
# of itself up to t = 4, and 7e-5 up to 6. At `_FAR` it is zero.
_LOG_TAIL = (
    -1.0, -1.1511999, -0.45860886, -0.053790816, 8.4106407e-3, -9.0170183e-4, 5.7389536e-5, -1.5965362e-6,
)  # fmt: skip
_FAR = 16.0


def ranked(block: Block, rule: Rule, like: Memory) -> Masks:
    ranks = [[_ranks(word, rule.absolute, like) for word in row] for row in block]

    def tile(top: int, group: int) -> Word:
        words = [ranks[top + cell // 4][2 * group + cell // 2 % 2] for cell in range(16)]
        keys = [word.bytes_with(tag(cell), (0x1054, 0x3254)[cell % 2]) for cell, word in enumerate(words)]
        return chosen(keys, rule.order)

    return [tile(0, group).bytes_with(tile(4, group), _HALVES[1]) for group in (0, 1)]


def _ranks(pair: Word, absolute: bool, like: Memory) -> Word:
    """Two unsigned halves in the order of the values. Adding 0 makes both zeros alike, and NaN highest."""
    kind, ones = ("bf16x2", 0x3F803F80) if like.stored == BFLOAT16_BITS else ("f16x2", 0x3C003C00)
    plain = (pair & 0x7FFF7FFF if absolute else pair).ptx(f"fma.rn.{kind}", ones, 0)
    return plain if absolute else plain ^ (plain.bytes_with(0, 0xBB99) | 0x80008000)


def masked(block: Block, masks: Masks) -> Block:
    def kept(mask: Word, bit: int) -> Word:
        low, high = (mask << 7 - place % 8 for place in (bit, bit + 1))
        return low.bytes_with(high, 0xCC88 + 0x1111 * (bit // 8))

    return [
        [word & kept(masks[place // 2], 4 * row + 2 * (place % 2)) for place, word in enumerate(words)]
        for row, words in enumerate(block)
    ]


def scaled(block: Block, masks: Masks, pruned: Word, kept: Word, like: Memory) -> Block:
    """The factors are float32, and one of 0 gives 0, even from an infinity."""

    def pair(word: Word, mask: Word, bit: int) -> Word:
        factors = [pruned.unless(mask & 1 << bit + half, kept) for half in (0, 1)]
        products = [
            factor.unless(factor, value.ptx("mul.rn.f32", factor))
            for value, factor in zip(word.widened(like), factors, strict=True)
        ]
        return Word.narrowed(products, like)

    return [
        [pair(word, masks[place // 2], 4 * row + 2 * (place % 2)) for place, word in enumerate(words)]
        for row, words in enumerate(block)
    ]


def transposed(block: Block) -> Block:
    return [
        [
            block[row][col // 2].bytes_with(block[row + 1][col // 2], _HALVES[col % 2])
            for row in range(0, 8, 2)
        ]
        for col in range(8)
    ]


def transposed_masks(masks: Masks) -> Masks:
    def within_tiles(mask: Word) -> Word:
        for distance, moving in ((3, 0x0A0A0A0A), (6, 0x00CC00CC)):
            difference = (mask ^ mask >> distance) & moving
            mask = mask ^ difference ^ difference << distance
        return mask

    left, right = map(within_tiles, masks)
    return [left.bytes_with(right, selector) for selector in _HALVES]


def packed(block: Block, masks: Masks) -> tuple[Block, Masks]:
    """Each row's two words of kept values, and the groups' nibbles. `block` is masked."""
    nibbles: Masks = [positions(mask) for mask in masks]

    def kept(row: int, group: int) -> Word:
        first, second = (
            (nibbles[group] >> 4 * (row % 2) + slot & 0x03030303) * 0x22 + 0x10101010 for slot in (0, 2)
        )
        selector = first.bytes_with(second, 0x40 + 0x11 * (row // 2))
        return block[row][2 * group].bytes_with(block[row][2 * group + 1], selector)

    return [[kept(row, group) for group in (0, 1)] for row in range(8)], nibbles


def interleaved(nibbles: Masks, lane: Word, down: int, across: int) -> Masks:
    """Four lanes trade nibbles, so that each has two whole words of the layout: of rows `k` and `k + 4`.

    `down` is the bit of `lane` that moves 8 rows, `across` the one that moves 16 columns, and `k` is the
    first bit plus twice the second.
    """
    lower, right = lane >> down & 1, lane >> across & 1
    own_nibbles, other_shift = lane.constant(0x0F0F0F0F) << lower * 4, (lower ^ 1) * 4
    first, second = (
        word & own_nibbles | (word >> other_shift & 0x0F0F0F0F).of_lane(lane ^ 1 << down) << other_shift
        for word in nibbles
    )
    own_bytes = right * 0x1111 + 0x6240
    received = first.bytes_with(second, own_bytes ^ 0x1111).of_lane(lane ^ 1 << across)
    own = first.bytes_with(second, own_bytes)
    return [own.bytes_with(received, right * 0x4444 ^ selector) for selector in (0x5140, 0x7362)]


def mapped(function: Callable[..., Word], like: Memory, *blocks: Block) -> Block:
    """`function` takes and gives float32."""
    return [
        [
            Word.narrowed([*map(function, *(word.widened(like) for word in words))], like)
            for words in zip(*rows, strict=True)
        ]
        for rows in zip(*blocks, strict=True)
    ]


def gelu(x: Word) -> Word:
    size = _size(x)
    return size.ptx("neg.f32").ptx("fma.rn.f32", _tail(size), x.ptx("max.NaN.f32", 0.0))


def gelu_backward(gradient: Word, x: Word) -> Word:
    size = _size(x)
    exponent = size.ptx("mul.rn.f32", -0.5 / math.log(2)).ptx("fma.rn.f32", size, -math.log2(math.tau) / 2)
    density = exponent.ptx("ex2.approx.ftz.f32")
    # The slope less a half is an odd function.
    above = size.ptx("fma.rn.f32", density, _tail(size).ptx("neg.f32").ptx("add.rn.f32", 0.5))
    return gradient.ptx("mul.rn.f32", (above ^ x & 1 << 31).ptx("add.rn.f32", 0.5))


def _size(x: Word) -> Word:
    return x.ptx("abs.f32").ptx("min.NaN.f32", _FAR)


def _tail(size: Word) -> Word:
    logarithm = size.ptx("fma.rn.f32", _LOG_TAIL[-1], _LOG_TAIL[-2])
    for coefficient in _LOG_TAIL[-3::-1]:
        logarithm = logarithm.ptx("fma.rn.f32", size, coefficient)
    return logarithm.ptx("ex2.approx.ftz.f32")
