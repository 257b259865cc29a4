"""The CPU's kernels for NHWC. Channels are the innermost loop, so each row is read from end to end."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from ops.backend import cpu as backend
from ops.backend.codegen.loops import share, use_widest_vectors
from ops.backend.codegen.memory import advance
from ops.backend.codegen.staging import MOST_OFFSET, Memory, Scalar, staged
from ops.backend.layout import Definition
from ops.depthwise import nhwc
from ops.depthwise.arithmetic import (
    Form,
    Problem,
    Tiles,
    WeightProblem,
    records,
    tap_sums,
    tiles_of,
    weight_records,
)
from ops.depthwise.geometry import Geometry
from ops.depthwise.tiling import Tile

LINE_BYTES = 64
# With no more than these, a tile's tests of the borders take as long as its sums.
FEW_CHANNELS = 64


def forward(form: Form, g: Geometry, tile: Tile) -> tuple[backend.Kernel, Any]:
    kernel = _nhwc(form, nhwc.lanes_of(g, tile.channels), g.out_channels <= FEW_CHANNELS and not form.banded)
    return kernel, tiles_of(g, tile.rows, tile.cols)


def of_weight(form: Form, g: Geometry, tile: Tile) -> tuple[backend.Kernel, Any, int]:
    lanes = nhwc.lanes_of(g, tile.channels).outputs
    return _nhwc_weight(form, lanes), tiles_of(g, tile.unroll, tile.cols), lanes


def rereads(form: Form) -> bool:
    """Whether the filter is too much for the registers."""
    return form.taps > 9 or not backend.has_avx512()


def add_to(sums: Memory, total: Memory, form: Form, lanes: int, operands: Any, wanted: Any = True) -> None:
    """Adds a tile's `tap_sums` to those in memory. The gradient's own goes to `total`, if it is `wanted`."""
    zero, (rows, gradient) = sums.zeros(lanes), operands
    for tap, value in tap_sums(form, rows, gradient, lambda tap: zero, rereads(form)):
        place, when = (sums + tap * lanes, True) if tap < form.taps else (total, wanted)
        place.write(place.read(lanes) + value, when)


def bands_of(form: Form, g: Any) -> Iterator[tuple[Any, Any]]:
    """Each row of a banded filter, and whether it is the first."""
    if not form.banded:
        return iter([(0, True)])
    return ((band, band.within(1)) for band in g.filter_height.steps())


def _offsets(g: Any, first: Scalar, lanes: int) -> Iterator[tuple[Scalar, Scalar]]:
    """The number and the offset of each vector from channel `first` on. The last overlaps the one before."""
    count = (g.out_channels - first).at_most(MOST_OFFSET)
    for vector in ((count + (lanes - 1)) // lanes).steps():
        yield vector, (vector * lanes).at_most(count - lanes)


def _is_interior(form: Form, g: Any, row: Scalar, col: Scalar) -> Scalar:
    top, left = form.down.start(row) - g.top, form.across.start(col) - g.left
    tests = [
        *((top + r).within(g.height) for r in (0, form.down.reach() - 1)),
        *((left + c).within(g.width) for c in (0, form.across.reach() - 1)),
        (row + (form.down.outputs - 1)).within(g.out_height),
        (col + (form.across.outputs - 1)).within(g.out_width),
    ]
    return functools.reduce(operator.and_, tests)


def _fetcher(
    form: Form, lanes: int, x: Memory, output: Memory, g: Any, image: Scalar, row: Scalar, col: Scalar
) -> Callable[[Scalar], None]:
    """Fetches a channel's share of what the next tile of these rows adds. Its rows above are still in L2."""
    rows, cols = (axis.start(axis.outputs) for axis in (form.down, form.across))
    top = form.down.start(row) - g.top + (form.down.reach() - rows)
    if form.banded:
        top += (g.filter_height - 1) * form.down.dilation
    left = form.across.start(col) - g.left + form.across.reach()
    x += ((image * g.height + top) * g.width + left) * g.channels
    output += ((image * g.out_height + row) * g.out_width + col + form.across.outputs) * g.out_channels
    lines = [(x + g.width * g.channels * r, cols) for r in range(rows)]
    lines += [
        (output + g.out_width * g.out_channels * i, form.across.outputs) for i in range(form.down.outputs)
    ]

    def fetch(channel: Scalar) -> None:
        for line, count in lines:
            for offset in range(0, count * lanes, LINE_BYTES // form.dtype.itemsize):
                (line + channel * count + offset).prefetch()

    return fetch


@backend.kernel
def _nhwc(form: Form, lanes: nhwc.Lanes, has_interior: bool) -> Definition:
    """With `has_interior`, the tiles that touch no border have code of their own."""
    unroll, cols, count = form.down.outputs, form.across.outputs, lanes.outputs

    @staged
    def tile(task: Any, g: Any, image: Scalar, first: Scalar, row: Scalar, col: Scalar) -> None:
        fetch = _fetcher(form, count, task.x, task.output, g, image, row, col)
        for interior in _is_interior(form, g, row, col).branches() if has_interior else [False]:
            for _, offset in _offsets(g, first, count):
                fetch(first + offset)
                write, _ = nhwc.tile_writer(
                    form, lanes, task, g, image, first, col, offset, rereads(form), interior
                )
                write(row)

    def body(task: Problem, g: Geometry, tiles: Tiles, part: int, parts: int) -> None:
        use_widest_vectors()
        for strip in range(*share(task.batch * tiles.down, part, parts)):
            image, down = divmod(strip, tiles.down)
            for col in range(0, g.out_width, cols):
                for row in range(down * tiles.rows, min((down + 1) * tiles.rows, g.out_height), unroll):
                    for first in range(0, g.out_channels, MOST_OFFSET):
                        tile((task, g, image, min(first, g.out_channels - count), row, col))

    return Definition(body, records(form.dtype, Tiles))


@backend.kernel
def _nhwc_weight(form: Form, lanes: int) -> Definition:
    cols = form.across.outputs

    @staged
    def tile(task: Any, g: Any, sums: Memory, image: Scalar, first: Scalar, row: Scalar, col: Scalar) -> None:
        fetch = _fetcher(form, lanes, task.x, task.gradient, g, image, row, col)
        taps = g.filter_height * g.filter_width
        for vector, offset in _offsets(g, first, lanes):
            fetch(first + offset)
            own = sums + vector * (taps + 1) * lanes
            operands = nhwc.weight_operands(form, lanes, task, g, first, col, offset)
            for band, is_first in bands_of(form, g):
                given = operands(image, row, band)
                add_to(own + band * (form.taps * lanes), own + taps * lanes, form, lanes, given, is_first)

    def body(task: WeightProblem, g: Geometry, tiles: Tiles, part: int, parts: int) -> None:
        use_widest_vectors()
        each, padded = g.filter_height * g.filter_width + 1, (g.channels + lanes - 1) // lanes * lanes
        for strip in range(*share(task.batch * tiles.down, part, parts)):
            image, down = divmod(strip, tiles.down)
            for col in range(0, g.out_width, cols):
                for first in range(0, g.channels, MOST_OFFSET):
                    sums = advance(task.sums, (part * padded + first) * each)
                    tile((task, g, sums, image, min(first, g.channels - lanes), down * tiles.rows, col))

    return Definition(body, weight_records(form.dtype, Tiles))
