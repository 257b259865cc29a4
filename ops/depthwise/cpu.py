"""CPU kernels. A thread takes strips of rows, and works through them a tile of vectors at a time."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from ops.backend import cpu as backend
from ops.backend.codegen.floats import fma, widen
from ops.backend.codegen.loops import share, use_widest_vectors
from ops.backend.codegen.memory import advance, local_array
from ops.backend.codegen.staging import Scalar, staged
from ops.backend.layout import Definition, Pointer, helper
from ops.depthwise.arithmetic import (
    Form,
    Problem,
    Stages,
    Tiles,
    across_channels,
    channel_lanes,
    finished,
    finisher,
    reach,
    records,
    spread,
    sum_type,
    summed_rows,
    tiles_of,
)
from ops.depthwise.geometry import Geometry
from ops.depthwise.tiling import Tile, cpu_tile, why_general

# Products that make a thread worth its start.
GRAIN = 1 << 18
# In NCHW, the most outputs of a row that one window serves, and the elements of a window.
PANEL, WINDOW = 128, 10240
# The outputs that the general kernel has in hand.
RUN = 256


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
    kernel, tiles = (_general(dtype), ()) if why_general(g) else _tiled(dtype, g, asked)
    fields, work = (
        (batch, *stages, *g, *tiles),
        math.prod(g.output_shape(batch)) * g.filter_height * g.filter_width,
    )
    return lambda *addresses: kernel(backend.count_parts(work, GRAIN), *addresses, *fields)


def _tiled(dtype: torch.dtype, g: Geometry, asked: Tile) -> tuple[backend.Kernel, Tiles]:
    tile = asked.replacing(cpu_tile(g, dtype, backend.has_avx512()))
    form = Form(dtype, g.filter_width, g.stride_across, tile.unroll, tile.cols)
    if g.channels_last:
        kernel = _nhwc(form, *channel_lanes(g, tile.channels))
        return kernel, tiles_of(g, tile.rows, tile.cols)
    across = -(-g.out_width // PANEL)
    lanes = 1 << min(tile.cols, g.out_width // across).bit_length() - 1
    fitting = (WINDOW // _pitch(form, -(-g.out_width // across)) - form.size) // form.stride + 1
    rows = min(tile.rows, fitting // tile.unroll * tile.unroll)
    return _nchw(form._replace(cols=1), lanes), Tiles(-(-g.out_height // rows), across, rows)


def _rereads(form: Form) -> bool:
    """Whether the filter is too much for the registers."""
    return form.size > 3 or not backend.has_avx512()


def _pitch(form: Form, outputs: int) -> int:
    """A strided vector's load reaches a little past its last lane."""
    return reach(form, outputs) + form.stride - 1


@backend.kernel
def _nhwc(form: Form, lanes: int, sources: int) -> Definition:
    tile = across_channels(form, False, lanes, sources, _rereads(form))
    unroll, cols = form.unroll, form.cols

    @staged
    def fetch_next(task: Any, g: Any, image: Scalar, channel: Scalar, row: Scalar, col: Scalar) -> None:
        """What the next tile of these rows reads first, and writes. Its rows above are still in L2."""
        down, across = (reach(form, side) - side * form.stride for side in (unroll, cols))
        top, left = row * form.stride - g.top + down, (col + cols) * form.stride - g.left + across
        source = channel // g.multiplier if sources else channel
        x = task.x + ((image * g.height + top) * g.width + left) * g.channels + source
        output = task.output + ((image * g.out_height + row) * g.out_width + col + cols) * g.out_channels
        for r, c in itertools.product(range(unroll * form.stride), range(cols * form.stride)):
            (x + (g.width * r + c) * g.channels).prefetch()
        for i, j in itertools.product(range(unroll), range(cols)):
            (output + (g.out_width * i + j) * g.out_channels + channel).prefetch()

    def body(task: Problem, g: Geometry, tiles: Tiles, part: int, parts: int) -> None:
        """Channels are the innermost loop, so each row of the input is read from end to end."""
        use_widest_vectors()
        for strip in range(*share(task.batch * tiles.down, part, parts)):
            image, down = divmod(strip, tiles.down)
            for col in range(0, g.out_width, cols):
                for row in range(down * tiles.rows, min((down + 1) * tiles.rows, g.out_height), unroll):
                    for channel in range(0, g.out_channels, lanes):
                        fetch_next((task, g, image, channel, row, col))
                        # The last vector overlaps the one before it.
                        tile((task, g, tiles, image, min(channel, g.out_channels - lanes), row, col))

    return Definition(body, records(form.dtype, Tiles))


@backend.kernel
def _nchw(form: Form, lanes: int) -> Definition:
    size, stride, unroll, real = form.size, form.stride, form.unroll, sum_type(form.dtype)
    margin, rereading = _pitch(form, 0), _rereads(form)

    @staged
    def rows_of_window(
        task: Any,
        window: Any,
        pitch: Scalar,
        channel: Scalar,
        output: Any,
        following: Any,
        sizes: list[Scalar],
    ) -> None:
        rows, cols, out_width, width = sizes
        filters = task.weight + channel * size**2
        weights = [spread((filters + tap).read(1), 1, lanes) for tap in range(size**2)]
        finish, kept = finisher(task, channel, 1, lanes), range(0, lanes * stride, stride)
        for step in ((rows + (unroll - 1)) // unroll).steps():
            for vector in ((cols + (lanes - 1)) // lanes).steps():
                # The last vector overlaps the one before it.
                row, col = step * unroll, (vector * lanes).at_most(cols - lanes)
                corner = window + (row * pitch + col) * stride
                # The next strip's input and output arrive while this one is computed.
                for i, j in itertools.product(range(unroll * stride), range(0, lanes * stride, lanes)):
                    (following + (row * stride + i) * width + col * stride + j).prefetch()
                for i in range(unroll):
                    (output + (row + rows + i) * out_width + col).prefetch()

                def row_at(r: int, corner: Any = corner) -> Any:
                    return lambda c: (corner + pitch * r + c).read(lanes * stride).picked(kept)

                for i, [total] in summed_rows(form, row_at, lambda a, b: weights[a * size + b], rereading):
                    (output + (row + i) * out_width + col).write(finish(total), (row + i).within(rows))

    def body(task: Problem, g: Geometry, tiles: Tiles, part: int, parts: int) -> None:
        """A strip's input is first widened into a window with its padding, so the tiles test no bounds."""
        use_widest_vectors()
        window = local_array(real, WINDOW)
        for panel in range(tiles.across):
            col, end = share(g.out_width, panel, tiles.across)
            pitch, left = (end - col) * stride + margin, col * stride - g.left
            low, high = max(-left, 0), min(g.width - left, pitch)
            for k in range((tiles.rows * stride + size - stride) * pitch):
                window[k] = 0
            for strip in range(*share(task.batch * g.channels * tiles.down, part, parts)):
                plane, down = divmod(strip, tiles.down)
                row = down * tiles.rows
                rows, top = min(tiles.rows, g.out_height - row), row * stride - g.top
                for r in range(rows * stride + size - stride):
                    line, source = (
                        advance(window, r * pitch),
                        advance(task.x, (plane * g.height + top + r) * g.width + left),
                    )
                    if 0 <= top + r < g.height:
                        for c in range(low, high):
                            line[c] = widen(source[c])
                    else:
                        for c in range(low, high):
                            line[c] = 0
                below = plane * g.height + top + rows * stride + size // 2
                following, sizes = (
                    advance(task.x, below * g.width + left),
                    (rows, end - col, g.out_width, g.width),
                )
                for target in range(plane * g.multiplier, (plane + 1) * g.multiplier):
                    output = advance(task.output, (target * g.out_height + row) * g.out_width + col)
                    channel = target % g.out_channels
                    rows_of_window((task, window, pitch, channel, output, following, sizes))

    return Definition(body, records(form.dtype, Tiles))


@backend.kernel
def _general(dtype: torch.dtype) -> Definition:
    real = sum_type(dtype)

    def body(task: Problem, g: Geometry, part: int, parts: int) -> None:
        """It adds each tap to a run of neighbouring outputs, in a loop that can be vectorised."""
        sums = local_array(real, RUN)
        length = g.out_channels if g.channels_last else g.out_width
        lines = task.batch * g.out_channels * g.out_height * g.out_width // length
        for line in range(*share(lines, part, parts)):
            for first in range(0, length, RUN):
                count, output = min(RUN, length - first), advance(task.output, line * length + first)
                for k in range(count):
                    sums[k] = 0
                if g.channels_last:
                    _add_channels(task, g, sums, line, first, count)
                    for k in range(count):
                        output[k] = finished(task, sums[k], first + k, real)
                else:
                    channel = _add_columns(task, g, sums, line, first, count)
                    for k in range(count):
                        output[k] = finished(task, sums[k], channel, real)

    return Definition(body, records(dtype))


@helper
def _add_channels(task: Problem, g: Geometry, sums: Pointer, pixel: int, first: int, count: int) -> None:
    image, row = divmod(pixel // g.out_width, g.out_height)
    for a in range(g.filter_height):
        r = row * g.stride_down + a * g.dilation_down - g.top
        for b in range(g.filter_width):
            c = pixel % g.out_width * g.stride_across + b * g.dilation_across - g.left
            if 0 <= r < g.height and 0 <= c < g.width:
                x = advance(task.x, ((image * g.height + r) * g.width + c) * g.channels)
                weight = advance(task.weight, (a * g.filter_width + b) * g.out_channels + first)
                if g.multiplier == 1:
                    for k in range(count):
                        sums[k] = fma(widen(x[first + k]), widen(weight[k]), sums[k])
                else:
                    for k in range(count):
                        sums[k] = fma(widen(x[(first + k) // g.multiplier]), widen(weight[k]), sums[k])


@helper
def _add_columns(task: Problem, g: Geometry, sums: Pointer, line: int, first: int, count: int) -> int:
    """Returns the channel."""
    plane, row = divmod(line, g.out_height)
    channel, step = plane % g.out_channels, g.stride_across
    for a in range(g.filter_height):
        r = row * g.stride_down + a * g.dilation_down - g.top
        if 0 <= r < g.height:
            for b in range(g.filter_width):
                c = first * step + b * g.dilation_across - g.left
                x = advance(task.x, (plane // g.multiplier * g.height + r) * g.width + c)
                weight = widen(task.weight[(channel * g.filter_height + a) * g.filter_width + b])
                for k in range(max(-(c // step), 0), min(-((c - g.width) // step), count)):
                    sums[k] = fma(widen(x[k * step]), weight, sums[k])
    return channel
