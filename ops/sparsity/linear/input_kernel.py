"""The CUDA kernel that quantises an int8 layer's input, to the same bits as `codes.of_input`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from numba import cuda, uint32

from ops.backend import cuda as backend
from ops.backend.codegen.bit_ops import Word, read_words, write_words
from ops.backend.codegen.hopper import let_the_next_kernel_start, wait_for_the_kernel_ahead
from ops.backend.codegen.memory import local_array
from ops.backend.codegen.staging import Memory, Scalar, staged
from ops.backend.codegen.warp import WARP, from_lane, lane_index, running_max, shared_array
from ops.backend.layout import Definition, Pointer, record

THREADS = 256
WARPS = THREADS // WARP
# Pieces of eight elements that a thread reads at once.
PIECES = 4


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
        """Magnitudes order as their bits do, with NaN highest."""
        let_the_next_kernel_start(row.builder)
        wait_for_the_kernel_ahead(row.builder)
        for _, words, _ in _pieces(rows, row, thread):
            found = Word.of(largest.integer())
            for word in words:
                found = found.ptx("max.u32", word & 0x7FFF0000).ptx("max.u32", word << 16 & 0x7FFF0000)
            found.builder.store(found.value, largest.address)

    @staged
    def write(rows: Any, row: Scalar, thread: Scalar, largest: Scalar) -> None:
        def rounded(value: Word) -> Word:
            return Word.narrowed([value, value], rows.x).widened(rows.x)[0]

        scale = rounded(Word.of(largest).widened(rows.x)[1].ptx("div.rn.f32", 127.0).ptx("max.NaN.f32", 1e-5))
        write_words(rows.scales + row, [scale], thread.within(1))
        inverse = scale.ptx("rcp.rn.f32")
        if dtype == torch.bfloat16:
            inverse = rounded(inverse)
        target = rows.codes + row * ((rows.width + 15) // 16 * 16)
        for place, words, inside in _pieces(rows, row, thread):
            values = [value.ptx("mul.rn.f32", inverse) for word in words for value in word.widened(rows.x)]
            if dtype == torch.bfloat16:
                values = [rounded(value) for value in values]
            codes = [
                value.ptx("cvt.rni.s32.f32").ptx("max.s32", -127).ptx("min.s32", 127) for value in values
            ]
            pairs = [low.bytes_with(high, 0x40) for low, high in zip(codes[::2], codes[1::2], strict=True)]
            write_words(target + place, [pairs[k].bytes_with(pairs[k + 1], 0x5410) for k in (0, 2)], inside)

    def body(rows: Rows) -> None:
        row, thread, of_warps = cuda.blockIdx.x, cuda.threadIdx.x, shared_array(uint32, WARPS)
        own = local_array(uint32, 1)
        own[0] = 0
        rank((rows, row, thread, own))
        largest = running_max(own[0])
        if lane_index() == WARP - 1:
            of_warps[thread // WARP] = largest
        cuda.syncthreads()
        write((rows, row, thread, from_lane(running_max(of_warps[thread % WARPS]), WARP - 1)))

    return Definition(
        body, [record(Rows, x=dtype, codes=torch.uint8, scales=torch.float32)], starts_early=True
    )


def _pieces(rows: Any, row: Scalar, thread: Scalar) -> Iterator[tuple[Scalar, list[Word], Scalar]]:
    """The place, the words and the existence of each of a thread's pieces."""
    span = 8 * THREADS * PIECES
    for turn in ((rows.width + span - 1) // span).steps():
        places = [turn * span + (thread + THREADS * piece) * 8 for piece in range(PIECES)]
        exist = [place.within(rows.width) for place in places]
        read = [
            read_words(rows.x + row * rows.width + place, 4, it)
            for place, it in zip(places, exist, strict=True)
        ]
        yield from zip(places, read, exist, strict=True)
