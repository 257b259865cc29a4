"""CUDA kernels. A thread owns a tile of outputs and keeps its sums in registers; L1 serves the overlaps."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from numba import int64, uint32
from torch import Tensor

from ops.backend import cuda as backend
from ops.backend.codegen.staging import Integer, Memory, Reals, Scalar, staged
from ops.backend.codegen.warp import thread_index
from ops.backend.layout import Definition, Pointer, helper, record
from ops.backend.runtime.plans import allocator
from ops.depthwise import cuda_nchw, cuda_totals, nhwc
from ops.depthwise.arithmetic import (
    Factors,
    Form,
    Problem,
    Rows,
    Tiles,
    WeightProblem,
    Writer,
    form_of,
    oriented,
    records,
    sum_dtype,
    sum_type,
    summed_rows,
    tap_sums,
    tiles_of,
    weight_records,
    write_one_output,
)
from ops.depthwise.cuda_nchw import Pieces
from ops.depthwise.geometry import Geometry
from ops.depthwise.options import Stages, TapSums
from ops.depthwise.tiling import WIDEST_BYTES, Tile, cuda_fused_tile, cuda_tile, cuda_weight_tile, why_general

CAN_FUSE_GRADIENTS = CAN_CAST = True
THREADS = 128
BLOCKS_PER_SM = 4
MOST_TILES = 2**31 - 1
# About as many as an H100 holds at once. It is fixed, so that a tile adds in one order on every GPU.
WEIGHT_THREADS = 1 << 16


class Shares(NamedTuple):
    """How the threads of the weight's gradient divide the rows of tiles, over all images."""

    parts: int
    threads: int  # for each row of a banded filter
    bands: int


class Fused(NamedTuple):
    """For a weight's kernel whose form is `flipped`, which gives the input's gradient too.

    Its geometry is transposed, so its window is of the gradient and its tile of the input.
    """

    weight: Pointer
    of_input: Pointer


def launcher(
    dtype: torch.dtype,
    device: torch.device,
    g: Geometry,
    stages: Stages,
    asked: Tile,
    batch: int,
    misalignment: int,
) -> Callable[..., None]:
    """Returns a function of the five addresses of `Problem`."""
    fields, outputs = (batch, *stages.flags(), *g), math.prod(g.output_shape(batch))
    if not why_general(g):
        aligned = _aligned(torch.float32 if stages.wide else dtype, misalignment)
        kernel, tiles, lanes = _tiled(dtype, g, asked, max(aligned, 1), stages.activation, stages.wide)
        if (threads := batch * g.out_channels // lanes * tiles.down * tiles.across) <= MOST_TILES:
            return kernel.on(device.index, -(-threads // THREADS), *fields, *tiles)
        if g.is_upsampled() or stages.wide or stages.activation not in ("", "relu"):
            raise ValueError(f"a result of {outputs:,} elements is too large for one call: split the batch")
    return _general(dtype).on(device.index, -(-outputs // THREADS), *fields)


def weight_launcher(
    dtype: torch.dtype,
    device: torch.device,
    g: Geometry,
    wanted: TapSums,
    asked: Tile,
    batch: int,
    misalignment: int,
) -> Callable[..., None]:
    """Returns a function of the addresses of the input and the gradient, and of two contiguous results.

    Those get each channel's sums for the taps, and its sum of the gradient. `Fused` may follow.
    """
    g = g.transposed() if wanted.with_input else g
    kernel, tiles, lanes = _of_weight(dtype, g, asked, _aligned(dtype, misalignment))
    taps = g.filter_height * g.filter_width
    bands, each = (
        g.filter_height if form_of(dtype, g, asked).banded else 1,
        g.channels // lanes * tiles.across,
    )
    count = min(max(WEIGHT_THREADS // (bands * each), 1), batch * tiles.down)
    shares = Shares(count, count * each, bands)
    launch = kernel.on(device.index, -(-bands * shares.threads // THREADS), batch, *g, *tiles, *shares)
    parts, empty, real = count * tiles.across, allocator(device), sum_dtype(dtype)
    add_up, size = cuda_totals.launcher(device, g, parts, wanted), ((taps + 1) * parts * g.channels,)

    def run(x: int, gradient: int, of_taps: Tensor, of_gradient: Tensor, *fused: int) -> None:
        sums = empty(size, (1,), real)
        launch(*((*fused, gradient, x) if fused else (0, 0, x, gradient)), sums.data_ptr())
        add_up(sums.data_ptr(), of_taps.data_ptr(), of_gradient.data_ptr())

    return run


def _aligned(dtype: torch.dtype, misalignment: int) -> int:
    return math.gcd(misalignment, WIDEST_BYTES) // dtype.itemsize


def _tiled(
    dtype: torch.dtype, g: Geometry, asked: Tile, aligned: int, activation: str = "", wide: str = ""
) -> tuple[backend.Kernel, Tiles, int]:
    """The kernel, its tiles, and a thread's channels. The inputs are aligned to `aligned` elements."""
    tile = asked.replacing(cuda_tile(g, dtype)).upsampled(g)
    form, looped = form_of(dtype, g, tile, activation)._replace(wide=wide), tile.rows > tile.unroll
    tiles = tiles_of(g, tile.rows, tile.cols)
    if g.channels_last:
        lanes = nhwc.lanes_of(g, min(tile.channels, math.gcd(g.out_channels, aligned)))
        return _nhwc(form, looped, lanes), tiles, lanes.outputs
    return (
        _nchw(form, looped, cuda_nchw.pieces_of(form, g, aligned, WIDEST_BYTES // dtype.itemsize)),
        tiles,
        1,
    )


def _of_weight(
    dtype: torch.dtype, g: Geometry, asked: Tile, aligned: int
) -> tuple[backend.Kernel, Tiles, int]:
    tile = asked.replacing((cuda_fused_tile if g.flipped else cuda_weight_tile)(g, dtype))
    form, tiles = form_of(dtype, g, tile), tiles_of(g, tile.unroll, tile.cols)
    if g.channels_last:
        widest = WIDEST_BYTES // sum_dtype(dtype).itemsize
        lanes = nhwc.lanes_of(g, min(tile.channels, math.gcd(g.channels, aligned, widest))).outputs
        return _nhwc_weight(form, lanes), tiles, lanes
    return _nchw_weight(form, cuda_nchw.pieces_of(form, g, aligned, aligned)), tiles, 1


def _first_rows(form: Form, looped: bool, row: Scalar, tiles: Any, weight: Factors) -> Iterator[Scalar]:
    """That of each unrolled step of a tile. `weight` is cached, and is read before any loop."""
    if not looped:
        yield row
        return
    for a, b in itertools.product(range(0 if form.banded else form.down.taps), range(form.across.taps)):
        weight(a, b)
    for step in (tiles.rows.short() // form.down.outputs).steps():
        yield row + step * form.down.outputs


def _write_tap_sums(
    form: Form, lanes: int, task: Any, tiles: Any, shares: Any, place: list[Scalar],
    operands: Callable[[Scalar, Scalar, Integer], tuple[Rows, Factors]], weight: Factors, write: Writer,
) -> None:  # fmt: skip
    """A thread's sums over its share of the rows of tiles. No other thread writes them, so none is atomic.

    The last two arguments are for `Fused`.
    """
    taps = list(itertools.product(range(form.down.taps), range(form.across.taps)))
    filters = {tap: oriented(form, weight)(*tap) for tap in taps if form.flipped}
    band, thread, share = place
    count, down = shares.parts.short(), tiles.down.short()

    def add_tile(step: Scalar, sums: list[Reals]) -> list[Reals]:
        number = step * count + share.short()
        image = number // down
        row = (number - image * down) * form.down.outputs
        rows, factors = operands(image, row, band.short() if form.banded else 0)
        window = functools.cache(lambda r: functools.cache(rows(r)))
        *of_taps, total = (
            one
            for _, one in sorted(tap_sums(form, window, factors, sums.__getitem__), key=lambda one: one[0])
        )
        if form.flipped:
            zero, total = task.x.zeros(lanes), sums[-1]
            write(
                image,
                row,
                summed_rows(form.down, form.across, window, lambda *tap: filters[tap], lambda *_: zero),
            )
            for i, j in itertools.product(range(form.down.outputs), range(form.across.outputs)):
                total += window(i + form.down.taps // 2)(j + form.across.taps // 2)
        return [*of_taps, total]

    steps = (task.batch.short() * down - share.short() + count - 1) // count
    *sums, total = steps.folded(add_tile, [task.x.zeros(lanes)] * (form.taps + 1))
    first, length = task.sums + thread * lanes, shares.threads * lanes
    for tap, value in enumerate(sums[:: -1 if form.flipped else 1]):
        (first + (band * form.taps + tap) * length).write(value)
    (first + shares.bands * form.taps * length).write(total, band.within(1))


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _nhwc(form: Form, looped: bool, lanes: nhwc.Lanes) -> Definition:
    cols, count = form.across.outputs, lanes.outputs

    @staged
    def tile(task: Any, g: Any, tiles: Any, image: Scalar, channel: Scalar, row: Scalar, col: Scalar) -> None:
        write, weight = nhwc.tile_writer(form, lanes, task, g, image, channel, col.short())
        for first in _first_rows(form, looped, row.short(), tiles, weight):
            write(first)

    def body(task: Problem, g: Geometry, tiles: Tiles) -> None:
        """Neighbouring threads have neighbouring channels of one tile, so a warp reads whole lines."""
        rest, vector = _divided(thread_index(THREADS), uint32(g.out_channels) // uint32(count))
        rest, across = _divided(rest, tiles.across)
        image, down = _divided(rest, tiles.down)
        if image < task.batch:
            tile((task, g, tiles, image, vector * count, down * tiles.rows, across * cols))

    return Definition(body, records(form.dtype, Tiles, wide=form.wide))


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _nhwc_weight(form: Form, lanes: int) -> Definition:
    cols = form.across.outputs

    @staged
    def column(
        fused: Any, task: Any, g: Any, tiles: Any, shares: Any, place: Any, channel: Scalar, col: Scalar
    ) -> None:
        def weight(a: int, b: int) -> Reals:
            first: Memory = fused.weight + channel
            return first.skipping(a * form.across.taps + b, g.channels.short()).read(lanes)

        operands = nhwc.weight_operands(form, lanes, task, g, channel, col.short())
        results = nhwc.output_columns(fused.of_input, g, form.across, channel, col.short())
        _write_tap_sums(form, lanes, task, tiles, shares, place, operands, weight, results.write)

    def body(fused: Fused, task: WeightProblem, g: Geometry, tiles: Tiles, shares: Shares) -> None:
        band, thread = _divided(thread_index(THREADS), shares.threads)
        rest, vector = _divided(thread, uint32(g.channels) // uint32(lanes))
        share, across = _divided(rest, tiles.across)
        if band < shares.bands:
            column((fused, task, g, tiles, shares, (band, thread, share), vector * lanes, across * cols))

    return Definition(body, _weight_records(form.dtype))


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _nchw(form: Form, looped: bool, pieces: Pieces) -> Definition:
    cols = form.across.outputs

    @staged
    def tile(task: Any, g: Any, tiles: Any, plane: Scalar, row: Scalar, col: Scalar) -> None:
        write, weight = cuda_nchw.tile_writer(form, pieces, task, g, plane, col.short())
        for first in _first_rows(form, looped, row.short(), tiles, weight):
            write(first)

    def body(task: Problem, g: Geometry, tiles: Tiles) -> None:
        """Neighbouring threads have neighbouring tiles of a plane, and small planes share a warp."""
        rest, across = _divided(thread_index(THREADS), tiles.across)
        plane, down = _divided(rest, tiles.down)
        if plane < task.batch * g.out_channels:
            tile((task, g, tiles, plane, down * tiles.rows, across * cols))

    return Definition(body, records(form.dtype, Tiles))


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _nchw_weight(form: Form, pieces: Pieces) -> Definition:
    cols = form.across.outputs

    @staged
    def column(
        fused: Any, task: Any, g: Any, tiles: Any, shares: Any, place: Any, channel: Scalar, col: Scalar
    ) -> None:
        def weight(a: int, b: int) -> Reals:
            value: Reals = (fused.weight + channel * form.taps + (a * form.across.taps + b)).read(1)
            return value

        operands = cuda_nchw.weight_operands(form, pieces, task, g, channel, col.short())
        write = cuda_nchw.sums_writer(form, pieces, fused.of_input, g, col.short())
        _write_tap_sums(
            form, 1, task, tiles, shares, place, operands, weight,
            lambda image, row, sums: write(image * g.channels + channel, row, sums),
        )  # fmt: skip

    def body(fused: Fused, task: WeightProblem, g: Geometry, tiles: Tiles, shares: Shares) -> None:
        band, thread = _divided(thread_index(THREADS), shares.threads)
        rest, across = _divided(thread, tiles.across)
        channel, share = _divided(rest, shares.parts)
        if band < shares.bands:
            column((fused, task, g, tiles, shares, (band, thread, share), channel, across * cols))

    return Definition(body, _weight_records(form.dtype))


@backend.kernel(THREADS)
def _general(dtype: torch.dtype) -> Definition:
    real = sum_type(dtype)

    def body(task: Problem, g: Geometry) -> None:
        """A thread owns one output."""
        index = thread_index(THREADS)
        if index < task.batch * g.out_channels * g.out_height * g.out_width:
            write_one_output(task, g, index, real)

    return Definition(body, records(dtype))


def _weight_records(dtype: torch.dtype) -> list[Any]:
    return [record(Fused, weight=dtype, of_input=dtype), *weight_records(dtype, Tiles, Shares)]


@helper
def _divided(value: int, by: int) -> tuple[int, int]:
    """`divmod` in 32 bits, which takes a fifth of the instructions."""
    quotient = uint32(uint32(value) // uint32(by))
    return int64(quotient), int64(uint32(value - quotient * uint32(by)))
