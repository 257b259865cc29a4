"""CUDA kernels. A thread owns a tile of outputs and keeps its sums in registers; L1 serves the overlaps."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from numba import int64, uint32

from ops.backend import cuda as backend
from ops.backend.codegen.floats import fma, widen
from ops.backend.codegen.staging import Memory, Reals, Scalar, staged
from ops.backend.codegen.warp import thread_index
from ops.backend.layout import Definition, helper
from ops.depthwise.arithmetic import (
    Form,
    Problem,
    Stages,
    Tiles,
    across_channels,
    channel_lanes,
    finished,
    finisher,
    first_rows,
    reach,
    records,
    sum_type,
    summed_rows,
    tiles_of,
)
from ops.depthwise.geometry import Geometry
from ops.depthwise.tiling import WIDEST_BYTES, Tile, cuda_tile, why_general

THREADS = 128
BLOCKS_PER_SM = 4
MOST_TILES = 2**31 - 1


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
    fields, outputs = (batch, *stages, *g), math.prod(g.output_shape(batch))
    if not why_general(g):
        widest = WIDEST_BYTES // dtype.itemsize
        kernel, tiles, lanes = _tiled(dtype, g, asked, math.gcd(misalignment // dtype.itemsize, widest))
        if (threads := batch * g.out_channels // lanes * tiles.down * tiles.across) <= MOST_TILES:
            return kernel.on(device.index, -(-threads // THREADS), *fields, *tiles)
    return _general(dtype).on(device.index, -(-outputs // THREADS), *fields)


def _tiled(dtype: torch.dtype, g: Geometry, asked: Tile, aligned: int) -> tuple[backend.Kernel, Tiles, int]:
    """The kernel, its tiles, and a thread's channels. The inputs are aligned to `aligned` elements."""
    tile = asked.replacing(cuda_tile(g, dtype))
    form, looped = (
        Form(dtype, g.filter_width, g.stride_across, tile.unroll, tile.cols),
        tile.rows > tile.unroll,
    )
    tiles = tiles_of(g, tile.rows, tile.cols)
    if g.channels_last:
        lanes, sources = channel_lanes(g, min(tile.channels, math.gcd(g.out_channels, aligned)))
        return _nhwc(form, looped, lanes, sources), tiles, lanes
    piece = math.gcd(g.width, tile.cols * form.stride, aligned)
    out_piece = math.gcd(g.out_width, tile.cols, WIDEST_BYTES // dtype.itemsize)
    return _nchw(form, looped, piece, g.left % piece, out_piece), tiles, 1


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _nhwc(form: Form, looped: bool, lanes: int, sources: int) -> Definition:
    tile, cols = across_channels(form, looped, lanes, sources), form.cols

    def body(task: Problem, g: Geometry, tiles: Tiles) -> None:
        """Neighbouring threads have neighbouring channels of one tile, so a warp reads whole lines."""
        rest, vector = _divided(thread_index(THREADS), uint32(g.out_channels) // uint32(lanes))
        rest, across = _divided(rest, tiles.across)
        image, down = _divided(rest, tiles.down)
        if image < task.batch:
            tile((task, g, tiles, image, vector * lanes, down * tiles.rows, across * cols))

    return Definition(body, records(form.dtype, Tiles))


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _nchw(form: Form, looped: bool, piece: int, skew: int, out_piece: int) -> Definition:
    """Rows are read in aligned pieces of `piece` elements, and a window begins `skew` before one."""
    cols = form.cols

    @staged
    def tile(task: Any, g: Any, tiles: Any, plane: Scalar, row: Scalar, col: Scalar) -> None:
        width, out_width, row, col = g.width.short(), g.out_width.short(), row.short(), col.short()
        channel = plane - plane.short() // g.out_channels.short() * g.out_channels.short()
        filters = task.weight + channel * form.size**2
        weight = functools.cache(lambda a, b: (filters + (a * form.size + b)).read(1))
        finish = finisher(task, channel, 1, 1)
        left = col * form.stride - g.left.short() + skew
        spans = _spans(-skew, reach(form, cols) - skew, piece)
        in_cols = [(left + start).within(width) for start, _ in spans]
        out_cols = [(col + j).within(out_width) for j in range(0, cols, out_piece)]
        source = plane.short() // g.multiplier.short()

        for first in first_rows(form, looped, row, tiles, weight):
            top = first * form.stride - g.top.short()
            x = task.x + (g.height * source + top) * g.width + left
            output = task.output + (plane * g.out_height + first) * g.out_width + col

            def row_at(r: int, x: Memory = x, top: Scalar = top) -> Callable[[int], Reals]:
                line, inside = x.skipping(r, width), (top + r).within(g.height.short())
                pieces = zip(spans, in_cols, strict=True)
                held = Reals.join(
                    [(line + start).read(count, inside & fits) for (start, count), fits in pieces]
                )
                return lambda c: held.picked([c - skew - spans[0][0]])

            for i, sums in summed_rows(form, row_at, weight):
                line, inside = output.skipping(i, out_width), (first + i).within(g.out_height.short())
                for j, fits in zip(range(0, cols, out_piece), out_cols, strict=True):
                    (line + j).write(Reals.join([*map(finish, sums[j : j + out_piece])]), inside & fits)

    def body(task: Problem, g: Geometry, tiles: Tiles) -> None:
        """Neighbouring threads have neighbouring tiles of a plane, and small planes share a warp."""
        rest, across = _divided(thread_index(THREADS), tiles.across)
        plane, down = _divided(rest, tiles.down)
        if plane < task.batch * g.out_channels:
            tile((task, g, tiles, plane, down * tiles.rows, across * cols))

    return Definition(body, records(form.dtype, Tiles))


def _spans(start: int, stop: int, piece: int) -> list[tuple[int, int]]:
    """The first element and the count of the narrowest aligned loads, one a piece, that cover a range."""
    spans = []
    for edge in range(start // piece * piece, stop, piece):
        low, high = max(start, edge), min(stop, edge + piece) - 1
        count = 1 << ((low - edge) ^ (high - edge)).bit_length()
        spans.append((low // count * count, count))
    return spans


@backend.kernel(THREADS)
def _general(dtype: torch.dtype) -> Definition:
    real = sum_type(dtype)

    def body(task: Problem, g: Geometry) -> None:
        """A thread owns one output."""
        index = thread_index(THREADS)
        if g.channels_last:
            rest, channel = divmod(index, g.out_channels)
            rest, col = divmod(rest, g.out_width)
            image, row = divmod(rest, g.out_height)
            first, step = image * g.height * g.width * g.channels + channel // g.multiplier, g.channels
            tap, tap_step = channel, g.out_channels
        else:
            rest, col = divmod(index, g.out_width)
            rest, row = divmod(rest, g.out_height)
            image, channel = divmod(rest, g.out_channels)
            first, step = rest // g.multiplier * g.height * g.width, 1
            tap, tap_step = channel * g.filter_height * g.filter_width, 1
        if image < task.batch:
            total = real(0)
            for a in range(g.filter_height):
                r = row * g.stride_down + a * g.dilation_down - g.top
                for b in range(g.filter_width):
                    c = col * g.stride_across + b * g.dilation_across - g.left
                    if 0 <= r < g.height and 0 <= c < g.width:
                        value = widen(task.x[first + (r * g.width + c) * step])
                        total = fma(value, widen(task.weight[tap]), total)
                    tap += tap_step
            task.output[index] = finished(task, total, channel, real)

    return Definition(body, records(dtype))


@helper
def _divided(value: int, by: int) -> tuple[int, int]:
    """`divmod` in 32 bits, which takes a fifth of the instructions."""
    quotient = uint32(uint32(value) // uint32(by))
    return int64(quotient), int64(uint32(value - quotient * uint32(by)))
