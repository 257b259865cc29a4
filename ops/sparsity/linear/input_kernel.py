"""Quantises an int8 layer's input on CUDA, to the same bits as `codes.of_input`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from numba import cuda, uint32
from numba.core import cgutils

from ops.backend import cuda as backend
from ops.backend.codegen.bit_ops import Word, only_if, read_words, write_words
from ops.backend.codegen.hopper import (
    GROUP,
    let_the_next_kernel_start,
    publish_to_the_first_group,
    read_shared,
    wait_for_the_kernel_ahead,
    write_shared,
)
from ops.backend.codegen.memory import local_array
from ops.backend.codegen.staging import Memory, Scalar, staged
from ops.backend.codegen.warp import WARP, from_lane, lane_index, running_max, shared_array
from ops.backend.layout import Definition, Pointer, record

THREADS = 256
WARPS = THREADS // WARP
# The elements that a block reads at once, in pieces of eight.
SPAN = 8192


class Rows(NamedTuple):
    x: Pointer
    codes: Pointer  # their pitch is the width, rounded up to a multiple of 16
    scales: Pointer
    width: int  # a multiple of 8


@backend.kernel(THREADS)
def quantize(dtype: torch.dtype) -> Definition:
    """A block owns a row."""

    @staged
    def rank(rows: Any, row: Scalar, thread: Scalar, largest: Memory) -> None:
        let_the_next_kernel_start(row.builder)
        wait_for_the_kernel_ahead(row.builder)
        found = _largest(rows.x + row * rows.width, Word.of(rows.width), Word.of(thread), THREADS)
        found.builder.store(found.value, largest.address)

    @staged
    def write(rows: Any, row: Scalar, thread: Scalar, largest: Scalar) -> None:
        x, width = rows.x + row * rows.width, Word.of(rows.width)
        scale, inverse = _scale(Word.of(largest), x, dtype)
        write_words(rows.scales + row, [scale], thread.within(1))
        target = rows.codes + row * ((rows.width + 15) // 16 * 16)
        for place, words in _pieces(x, width.constant(0), width, Word.of(thread), THREADS):
            write_words(target + place.long(), _codes(words, inverse, x, dtype), place.below(width))

    def body(rows: Rows) -> None:
        row, thread, of_warps = cuda.blockIdx.x, cuda.threadIdx.x, shared_array(uint32, WARPS)
        own = local_array(uint32, 1)
        rank((rows, row, thread, own))
        largest = running_max(own[0])
        if lane_index() == WARP - 1:
            of_warps[thread // WARP] = largest
        cuda.syncthreads()
        write((rows, row, thread, from_lane(running_max(of_warps[thread % WARPS]), WARP - 1)))

    return Definition(
        body, [record(Rows, x=dtype, codes=torch.uint8, scales=torch.float32)], starts_early=True
    )


def quantize_to_shared(
    x: Memory, dtype: torch.dtype, width: Word, wanted: list[Word], thread: Word, codes: Word, spare: Word
) -> Word:
    """For a block's first group of warps. Returns the scale of one row.

    The `wanted` range of its codes goes to shared memory at `codes`. `spare` is 16 bytes of that memory.
    """
    largest = _largest(x, width, thread, GROUP)
    for distance in (1, 2, 4, 8, 16):
        largest = largest.ptx("max.u32", largest.of_lane(thread ^ distance))
    with only_if((thread % WARP).below(1)):
        write_shared(spare + thread // WARP * 4, [largest])
    publish_to_the_first_group(x.builder)
    for other in read_shared(spare, GROUP // WARP):
        largest = largest.ptx("max.u32", other)
    (scale, inverse), stop = _scale(largest, x, dtype), wanted[1].ptx("min.u32", width)
    for place, words in _pieces(x, wanted[0], stop, thread, GROUP):
        with only_if(place.below(stop)):
            write_shared(codes + place, _codes(words, inverse, x, dtype))
    publish_to_the_first_group(x.builder)
    return scale


def _largest(x: Memory, width: Word, thread: Word, threads: int) -> Word:
    """Of the thread's pieces, in the high half. Magnitudes order as their bits do, with NaN highest."""
    slot = cgutils.alloca_once_value(x.builder, width.constant(0).value)
    for _, words in _pieces(x, width.constant(0), width, thread, threads):
        found = Word(x.builder, x.builder.load(slot))
        for word in words:
            found = found.ptx("max.u32", word & 0x7FFF0000).ptx("max.u32", word << 16 & 0x7FFF0000)
        x.builder.store(found.value, slot)
    return Word(x.builder, x.builder.load(slot))


def _scale(largest: Word, like: Memory, dtype: torch.dtype) -> tuple[Word, Word]:
    """With its inverse."""
    scale = _rounded(largest.widened(like)[1].ptx("div.rn.f32", 127.0).ptx("max.NaN.f32", 1e-5), like)
    inverse = scale.ptx("rcp.rn.f32")
    return scale, _rounded(inverse, like) if dtype == torch.bfloat16 else inverse


def _codes(words: list[Word], inverse: Word, like: Memory, dtype: torch.dtype) -> list[Word]:
    values = [value.ptx("mul.rn.f32", inverse) for word in words for value in word.widened(like)]
    if dtype == torch.bfloat16:
        values = [_rounded(value, like) for value in values]
    codes = [value.ptx("cvt.rni.s32.f32").ptx("max.s32", -127).ptx("min.s32", 127) for value in values]
    pairs = [low.bytes_with(high, 0x40) for low, high in zip(codes[::2], codes[1::2], strict=True)]
    return [pairs[k].bytes_with(pairs[k + 1], 0x5410) for k in (0, 2)]


def _rounded(value: Word, like: Memory) -> Word:
    return Word.narrowed([value, value], like).widened(like)[0]


def _pieces(
    x: Memory, start: Word, stop: Word, thread: Word, threads: int
) -> Iterator[tuple[Word, list[Word]]]:
    """The place and the words of each of a thread's pieces. Those from `stop` on are zeros."""
    for first in start.up_to(stop, SPAN):
        places = [first + thread * 8 + ahead for ahead in range(0, SPAN, 8 * threads)]
        read = [read_words(x + place.long(), 4, place.below(stop)) for place in places]
        yield from zip(places, read, strict=True)
