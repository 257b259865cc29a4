"""The Hopper kernel that multiplies by a compressed weight of any kind.

It finds the result's transpose, since the tensor cores take the sparse operand on the left. Each group of
four warps owns a strip of outputs for a tile's rows, and one more warp fetches the stages. Where there are
few tiles, the blocks of a cluster split a tile's inputs. An int8 layer's only row is quantised here, while
the first stages arrive, which saves the host a launch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from numba import cuda

from ops.backend import cuda as backend
from ops.backend.codegen.bit_ops import Word, read_words, write_words
from ops.backend.codegen.hopper import (
    SplitSums,
    StageRing,
    Sums,
    in_one_lane,
    let_the_next_kernel_start,
    publish_barriers,
    transposed,
    wait_for_the_kernel_ahead,
)
from ops.backend.codegen.staging import Scalar, staged
from ops.backend.codegen.warp import WARP
from ops.backend.layout import Definition, Pointer, record
from ops.backend.runtime.tma_tiles import pool_bytes, stages_that_fit
from ops.sparsity.linear.input_kernel import quantize_to_shared
from ops.sparsity.linear.steps import STEPS, ThreadCoords
from ops.sparsity.linear.tiling import STRIP, Tiling, strip_of, tma_tiles_of

MOST_STAGES = 16
# compute-sanitizer takes the tensor cores to read eight whole rows from a block's last codes, so these bytes
# follow them. The last 16 are for `quantize_to_shared`.
AFTER_CODES = 512


class Call(NamedTuple):
    y: Pointer  # its pitch is the outputs, rounded up to a multiple of 4
    bias: Pointer
    has_bias: int
    row_scales: Pointer  # for int8
    x: Pointer  # for a tiling with `codes`


class Layer(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    band: int  # tiles of rows that go through all the outputs together, and so stay in L2
    output_scales: Pointer  # for int8
    starts: Pointer  # for blocks
    columns: Pointer


@functools.cache
def kernel(kind: str, dtype: torch.dtype, size: int, tiling: Tiling) -> backend.Kernel:
    return backend.Kernel(
        _product, (kind, dtype, size, tiling), WARP * (4 * tiling.strips + 1), tiling.resident
    )


def _product(kind: str, dtype: torch.dtype, size: int, tiling: Tiling) -> Definition:
    tma_tiles, side = tma_tiles_of(kind, size, tiling), strip_of(kind, size)
    split, sums_bytes = tiling.split, 4 * tiling.rows * STRIP * tiling.strips * (tiling.split - 1)
    sums_bytes += SplitSums.BARRIER_BYTES * (split > 1)
    codes_bytes = tiling.codes and tiling.codes + AFTER_CODES
    fetched = {name: one for name, one in tma_tiles.items() if name != "x" or not tiling.codes}
    stages = min(
        stages_that_fit(list(fetched.values()), tiling.resident, sums_bytes + codes_bytes), MOST_STAGES
    )
    pieces = size // side  # of a block, along each side

    def steps_of(layer: Any, strip: Word, rank: Word) -> list[Word]:
        """A block's first step, and the one after its last."""
        first, last = strip.constant(0), _pieces(layer.inputs, tiling.depth)
        if kind == "block":
            starts = layer.starts + (strip // pieces).long()
            first, last = (Word.of((starts + end).integer()) * pieces for end in (0, 1))
        return [first + (last - first) * (rank + end) // split for end in (0, 1)]

    def corners(layer: Any, row: Word, strip: Word, step: Word) -> list[tuple[Word, Word]]:
        if kind == "block":
            column = Word.of((layer.columns + (step // pieces).long()).integer()) * pieces + step % pieces
            return [(step * side, strip % pieces * 2 * side), (row, column * 2 * side)]
        firsts = {"weights": strip * STRIP, "x": row, "positions": strip}
        found = [(first, step * fetched[name].row_bytes) for name, first in firsts.items() if name in fetched]
        return [*found, (step * tiling.depth // size, strip * 4 * STRIP)] if kind == "int4" else found

    @staged
    def work(call: Any, layer: Any, *indices: Scalar) -> None:
        thread, block, blocks = map(Word.of, indices)
        sums, partial = (Sums(thread.builder, name, tiling.rows) for name in ("sum", "partial"))
        ring = StageRing(thread, list(fetched.values()), stages, 4 * tiling.strips, tiling.cluster)
        parts = SplitSums(thread, ring.end, sums, 4 * WARP * tiling.strips, split) if split > 1 else None
        publish_barriers(thread.builder, tiling.cluster * split)
        # The shuffle tells ptxas that a warp's lanes agree.
        coords = ThreadCoords((thread // WARP).of_lane(thread.constant(0)), thread % WARP)
        rank, block, blocks = block % split, block // split, blocks // split
        with in_one_lane(coords.warp, 0):
            ring.prefetch_maps()
        wait_for_the_kernel_ahead(thread.builder)
        let_the_next_kernel_start(thread.builder)
        with thread.builder.if_else(coords.warp.below(4 * tiling.strips).value) as (multiplying, fetching):
            with fetching, in_one_lane(coords.warp, 4 * tiling.strips):
                for row, strip in _tiles(layer, tiling, side, block, blocks):
                    for step in Word.up_to(*steps_of(layer, strip, rank)):
                        ring.fill(corners(layer, row, strip, step), block % tiling.cluster)
            with multiplying:
                codes, scale = ring.end + sums_bytes, None
                if tiling.codes:
                    wanted = [step * tiling.depth for step in steps_of(layer, block, rank)]
                    width, spare = Word.of(layer.inputs) + 7 & -8, codes + (codes_bytes - 16)
                    scale = quantize_to_shared(call.x, dtype, width, wanted, thread, codes, spare)
                for row, strip in _tiles(layer, tiling, side, block, blocks):
                    corner = row, strip + coords.strip
                    write = _writer(call, layer, kind, tiling.rows, side, coords, corner, scale)
                    sums.clear()
                    for step in Word.up_to(*steps_of(layer, strip, rank)):
                        stage = dict(zip(fetched, ring.acquire(), strict=True))
                        stage.setdefault("x", codes + step * tiling.depth)
                        STEPS[kind](dtype, tma_tiles, stage, coords, sums, partial)
                        ring.release(coords.lane)
                    added = "s32" if kind == "int8" else "f32"
                    with parts.in_the_first_block(rank, added) if parts else contextlib.nullcontext():
                        write(sums)
        ring.close()

    def body(call: Call, layer: Layer) -> None:
        work((call, layer, cuda.threadIdx.x, cuda.blockIdx.x, cuda.gridDim.x))

    records = (
        record(Call, y=dtype, bias=dtype, row_scales=torch.float32, x=dtype),
        record(Layer, output_scales=torch.float32, starts=torch.int64, columns=torch.int64),
    )
    pool = pool_bytes(list(fetched.values()), stages) + sums_bytes + codes_bytes
    return Definition(body, records, len(fetched), pool, tiling.cluster * split, starts_early=True)


def _pieces(length: Scalar, size: int) -> Word:
    return (Word.of(length) + size - 1) // size


def _tiles(layer: Any, tiling: Tiling, side: int, block: Word, blocks: Word) -> Iterator[tuple[Word, Word]]:
    """The first row and the first strip of each of a block's tiles."""
    cluster, band = tiling.cluster, Word.of(layer.band)
    down, across = _pieces(layer.rows, tiling.rows), _pieces(layer.outputs, side * tiling.strips * cluster)
    # A tile that is split has a cluster of its own.
    for tile in [block] if tiling.split > 1 else (block // cluster).up_to(down * across, blocks // cluster):
        top = tile // (band * across) * band
        height, rest = (down - top).ptx("min.u32", band), tile - top * across
        yield (
            (top + rest % height) * tiling.rows,
            (rest // height * cluster + block % cluster) * tiling.strips,
        )


def _writer(
    call: Any,
    layer: Any,
    kind: str,
    height: int,
    side: int,
    coords: ThreadCoords,
    corner: tuple[Word, Word],
    scale: Word | None,
) -> Callable[[Sums], None]:
    """Starts reading what a tile's results need, and returns the function that writes them.

    `corner` is its first row and its strip. `scale` is that of a row that the block has quantised.
    """
    (row, strip), rows, outputs, lane = corner, Word.of(layer.rows), Word.of(layer.outputs), coords.lane
    ours = [strip * side + coords.row + lower for lower in (0, 8)]
    biases = [
        Word.real((call.bias + one.long()).read(1, one.below(outputs) & call.has_bias.nonzero()))
        for one in ours
    ]
    if kind == "int8":
        factors = [read_words(layer.output_scales + one.long(), 1, one.below(outputs))[0] for one in ours]
        wanted = [row + lane + first for first in range(0, height, WARP)]
        scales = [scale or read_words(call.row_scales + one.long(), 1, one.below(rows))[0] for one in wanted]

    def pairs(sums: Sums, first: int) -> Iterator[Word]:
        """For eight rows from `first`, the results of each of the thread's two outputs."""
        if kind == "int8":
            of_rows = [scales[first // WARP].of_lane(coords.quarter * 2 + first % WARP + k) for k in (0, 1)]
        for half, bias in enumerate(biases):
            values = [sums[first // 2 + 2 * half + k] for k in (0, 1)]
            if kind == "int8":
                values = [value.ptx("cvt.rn.f32.s32").ptx("mul.f32", factors[half]) for value in values]
                values = [
                    value.ptx("fma.rn.f32", *rest, bias) for value, *rest in zip(values, of_rows, strict=True)
                ]
            else:
                values = [value.ptx("add.f32", bias) for value in values]
            yield Word.narrowed(values, call.y)

    def write(sums: Sums) -> None:
        """Neighbours trade a pair, so that each has four outputs in a row, and four lanes a whole sector."""
        odd, own, pitch = lane & 1, row + (lane >> 2), outputs + 3 & -4
        within = (coords.warp & 3) * 16 + odd * 8 + (lane & 2) * 2
        output = strip * side + within
        target, inside = (
            call.y + own.long() * pitch.long() + output.long(),
            output.below(outputs) & within.below(side),
        )
        for first in range(0, height, 8):
            low, high = map(transposed, pairs(sums, first))
            traded = high.unless(odd, low).of_lane(lane ^ 1)
            words = low.unless(odd, traded), traded.unless(odd, high)
            write_words(
                target.skipping(first, pitch.long().short()), words, (own + first).below(rows) & inside
            )

    return write
