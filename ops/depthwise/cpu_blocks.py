"""The CPU's kernels that take a block of channels at a time: for NCHW, and for large filters in NHWC.

A region of the block's planes is copied into a window, which has a vector of channels for each pixel and
zeros for the padding. So the vectors are full however narrow the planes are, and the tiles test no bounds.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import int64

from ops.backend import cpu as backend
from ops.backend.codegen.floats import narrow, widen
from ops.backend.codegen.loops import share, use_widest_vectors
from ops.backend.codegen.memory import advance, local_array
from ops.backend.codegen.staging import Integer, Memory, Reals, Scalar, staged
from ops.backend.layout import Definition, Pointer, helper, record
from ops.backend.runtime.plans import allocator
from ops.depthwise.arithmetic import (
    Factors,
    Form,
    Problem,
    Rows,
    WeightProblem,
    convolved,
    finisher,
    records,
    sum_dtype,
    weight_records,
)
from ops.depthwise.cpu_nhwc import add_to, bands_of, rereads
from ops.depthwise.geometry import Geometry
from ops.depthwise.tiling import Tile

# The pixels that an input's window aims for, and the most outputs of a row that one serves.
PIXELS, PANEL = 1024, 256
MOST_PLANES = 32  # of a block, in the input and the output


class Window(NamedTuple):
    """The part of each plane that a region reads or writes."""

    places: Pointer  # where it holds pixels that follow each other in the plane
    height: int  # of the plane
    width: int
    rows: int
    cols: int
    top: int  # how far the first region's begins before the plane
    left: int
    step_down: int  # from one region's to the next
    step_across: int
    step: int  # from a pixel to the next, in the tensor


class Regions(NamedTuple):
    down: int
    across: int


class Scratch(NamedTuple):
    """For each thread: the two windows, and each block's weights, scale and shift."""

    memory: Pointer
    size: int


class _Constants(NamedTuple):
    """What `finisher` reads."""

    scale: Memory
    shift: Memory
    scaled: Scalar
    shifted: Scalar
    relu: Scalar


def forward(form: Form, g: Geometry, tile: Tile) -> tuple[Callable[..., None], Any]:
    lanes = _lanes(form.dtype)
    constants = -(-g.out_channels // lanes) * (g.filter_height * g.filter_width + 2)
    return _with_windows(_blocks(form, lanes, g.channels_last), form, g, tile, constants), ()


def of_weight(form: Form, g: Geometry, tile: Tile) -> tuple[Callable[..., None], Any, int]:
    lanes = _lanes(form.dtype)
    return _with_windows(_blocks_weight(form, lanes, g.channels_last), form, g, tile, 0), (), lanes


def _lanes(dtype: torch.dtype) -> int:
    return (64 if backend.has_avx512() else 32) // sum_dtype(dtype).itemsize


def _with_windows(
    kernel: backend.Kernel, form: Form, g: Geometry, tile: Tile, more: int
) -> Callable[..., None]:
    """Gives the kernel its last four records. A thread needs `more` vectors than its windows."""
    down, across, lanes = form.down._replace(taps=g.filter_height), form.across, _lanes(form.dtype)
    cols = _even(g.out_width, PANEL, across.outputs)
    width = across.start(cols - across.outputs) + across.reach()
    fitting = max(PIXELS // width - down.reach(), 2 * down.reach()) * down.upsampling // down.stride
    rows = _even(g.out_height, min(tile.rows, fitting), down.outputs)
    height = down.start(rows - down.outputs) + down.reach()
    step = g.channels if g.channels_last else 1
    sizes = [
        (g.height, g.width, height, width, g.top, g.left, down.start(rows), across.start(cols), step),
        (g.out_height, g.out_width, rows, cols, 0, 0, rows, cols, step),
    ]
    places = [
        np.add.outer(np.arange(rows) * cols, np.arange(min(cols, width))) * lanes
        for _, width, rows, cols, *_ in sizes
    ]
    windows = [field for table, own in zip(places, sizes, strict=True) for field in (table.ctypes.data, *own)]
    size, real = (height * width + rows * cols + more) * lanes, sum_dtype(form.dtype)
    last, empty = (
        (size, -(-g.out_height // rows), -(-g.out_width // cols), *windows),
        allocator(torch.device("cpu")),
    )

    def run(parts: int, *fields: int, kept: object = places) -> None:
        scratch = empty((parts * size,), (1,), real)
        kernel(parts, *fields, scratch.data_ptr(), *last)

    return run


def _even(total: int, most: int, unit: int) -> int:
    """The size of the fewest equal parts of about `most` that cover `total`, in whole units."""
    units = -(-total // unit)
    return -(-units // -(-units // max(most // unit, 1))) * unit


def _more_records(dtype: torch.dtype) -> list[Any]:
    window = record(Window, places=torch.int64)
    return [record(Scratch, memory=sum_dtype(dtype)), record(Regions), window, window]


@helper
def _overlap(w: Window, down: int, across: int) -> tuple[int, int, int, int]:
    """Where a region's window meets the plane: the first pixel of each, and the rows and the columns."""
    top, left = down * w.step_down - w.top, across * w.step_across - w.left
    row, col = max(top, 0), max(left, 0)
    rows, cols = max(min(top + w.rows, w.height) - row, 0), max(min(left + w.cols, w.width) - col, 0)
    return row * w.width + col, (row - top) * w.cols + col - left, rows, cols


def _transposed(vectors: list[Reals]) -> list[Reals]:
    count = half = len(vectors)
    while half := half // 2:
        lower = [count + lane - half if lane & half else lane for lane in range(count)]
        upper = [lane + half for lane in lower]
        for i in (i for i in range(count) if not i & half):
            a, b = vectors[i], vectors[i + half]
            vectors[i], vectors[i + half] = a.mixed(b, lower), a.mixed(b, upper)
    return vectors


def _mover(lanes: int, channels_last: int, storing: bool) -> Any:
    """A helper that copies an overlap to a window from the planes that begin at `starts`, or back."""

    @staged
    def square(pixel: Memory, starts: Memory, line: Memory, places: Memory) -> None:
        planes = [pixel + (starts + lane).integer() for lane in range(lanes)]
        cells = [line + (places + lane).integer() for lane in range(lanes)]
        sources, targets = (cells, planes) if storing else (planes, cells)
        for target, values in zip(targets, _transposed([one.read(lanes) for one in sources]), strict=True):
            target.write(values)

    @staged
    def vector(pixel: Memory, cell: Memory) -> None:
        source, target = (cell, pixel) if storing else (pixel, cell)
        target.write(source.read(lanes))

    @helper
    def move_pixels(tensor: Pointer, starts: Pointer, window: Pointer, w: Window, overlap: Any) -> None:
        first, place, rows, cols = overlap
        for r in range(rows):
            for c in range(cols):
                pixel = advance(tensor, starts[0] + (first + r * w.width + c) * w.step)
                vector((pixel, advance(window, (place + r * w.cols + c) * lanes)))

    @helper
    def move(tensor: Pointer, starts: Pointer, window: Pointer, w: Window, overlap: Any) -> None:
        first, place, rows, cols = overlap
        if cols == w.width:
            rows, cols = 1, rows * cols
        for r in range(rows):
            pixel, line = advance(tensor, first + r * w.width), advance(window, (place + r * w.cols) * lanes)
            if cols >= lanes:
                for c in range(0, cols, lanes):
                    c = min(c, cols - lanes)
                    square((advance(pixel, c), starts, line, advance(w.places, c)))
                continue
            for k in range(cols * lanes):
                c, lane = divmod(k, lanes)
                if storing:
                    pixel[starts[lane] + c] = narrow(line[w.places[c] + lane], pixel)
                else:
                    line[w.places[c] + lane] = widen(pixel[starts[lane] + c])

    return move_pixels if channels_last else move


def _loader(lanes: int, channels_last: int) -> Any:
    """A helper that fills a window, and returns its overlap. The padding stays while that has one shape."""
    move = _mover(lanes, channels_last, storing=False)

    @helper
    def load(tensor: Pointer, starts: Pointer, window: Pointer, w: Window, overlap: Any, last: Any) -> Any:
        if overlap[1:] != last[1:]:
            for k in range(w.rows * w.cols * lanes):
                window[k] = 0
        move(tensor, starts, window, w, overlap)
        return overlap

    return load


def _finder(lanes: int) -> Any:
    """A helper that fills `starts` with where a block's planes begin: in the input, and in the output."""

    @helper
    def find(g: Geometry, regions: Regions, item: int, starts: Pointer) -> tuple[int, int, int, int]:
        rest, block = divmod(item, (g.out_channels + lanes - 1) // lanes)
        rest, across = divmod(rest, regions.across)
        image, down = divmod(rest, regions.down)
        # The last block overlaps the one before it. Where there is none, it repeats the last channel.
        first = max(min(block * lanes, g.out_channels - lanes), 0)
        for lane in range(lanes):
            plane = image * g.out_channels + min(first + lane, g.out_channels - 1)
            starts[lane] = (plane if g.multiplier == 1 else plane // g.multiplier) * g.height * g.width
            starts[lanes + lane] = plane * g.out_height * g.out_width
        if g.channels_last:
            starts[0] = image * g.height * g.width * g.channels + first
            starts[lanes] = image * g.out_height * g.out_width * g.channels + first
        return block, first, down, across

    return find


def _tiles(
    form: Form, lanes: int, inputs: list[Any], outputs: list[Any]
) -> Iterator[tuple[Callable[[Integer], Rows], Callable[[int, int], Memory]]]:
    """A loop over a region's tiles: each one's input from a row of the filter on, and its outputs' places."""
    (window, w), (results, out) = inputs, outputs
    rows, cols = out.rows // form.down.outputs, out.cols // form.across.outputs
    for i in rows.steps():
        for j in cols.steps():
            row, col = i * form.down.outputs, j * form.across.outputs
            corner = window + (form.down.start(row) * w.cols + form.across.start(col)) * lanes
            first = results + (row * out.cols + col) * lanes

            def rows_from(band: Integer, corner: Memory = corner) -> Rows:
                top = corner + w.cols * band * (form.down.dilation * lanes)
                return lambda r: lambda c: (top + w.cols * (r * lanes) + c * lanes).read(lanes)

            yield rows_from, lambda i, j, first=first: first + out.cols * (i * lanes) + j * lanes  # type: ignore[misc]


@backend.kernel
def _blocks(form: Form, lanes: int, channels_last: int) -> Definition:
    find, load, store = (
        _finder(lanes),
        _loader(lanes, channels_last),
        _mover(lanes, channels_last, storing=True),
    )

    @staged
    def compute(task: Any, g: Any, constants: Memory, inputs: Any, outputs: Any) -> None:
        def weights_from(band: Integer) -> Factors:
            first = constants + band * (form.taps * lanes) + 2 * lanes
            return lambda a, b: (first + (a * form.across.taps + b) * lanes).read(lanes)

        own = _Constants(constants, constants + lanes, task.scaled, task.shifted, task.relu)
        finish, zero, rereading = finisher(form, own, 0, lanes, lanes), constants.zeros(lanes), rereads(form)
        for rows_from, place in _tiles(form, lanes, inputs, outputs):
            for i, sums in convolved(form, g.filter_height, rows_from, weights_from, zero, rereading):
                for j, total in enumerate(sums):
                    place(i, j).write(finish(total))

    def body(
        task: Problem, g: Geometry, scratch: Scratch, regions: Regions, w: Window, out: Window,
        part: int, parts: int,
    ) -> None:  # fmt: skip
        use_widest_vectors()
        window = advance(scratch.memory, part * scratch.size)
        results = advance(window, w.rows * w.cols * lanes)
        taps, blocks = g.filter_height * g.filter_width, (g.out_channels + lanes - 1) // lanes
        starts, held = local_array(int64, MOST_PLANES), (0, 0, -1, 0)
        start, stop = share(task.batch * regions.down * regions.across * blocks, part, parts)
        for item in range(start, stop):
            block, first, down, across = find(g, regions, item, starts)
            constants = advance(results, (out.rows * out.cols + block * (taps + 2)) * lanes)
            for lane in range(lanes if item - start < blocks else 0):
                channel = min(first + lane, g.out_channels - 1)
                constants[lane] = widen(task.scale[channel]) if task.scaled else 1
                constants[lanes + lane] = widen(task.shift[channel]) if task.shifted else 0
                for tap in range(taps):
                    place = tap * g.channels + channel if channels_last else channel * taps + tap
                    constants[(tap + 2) * lanes + lane] = widen(task.weight[place])
            held = load(task.x, starts, window, w, _overlap(w, down, across), held)
            compute((task, g, constants, (window, w), (results, out)))
            store(task.output, advance(starts, lanes), results, out, _overlap(out, down, across))

    return Definition(body, [*records(form.dtype), *_more_records(form.dtype)])


@backend.kernel
def _blocks_weight(form: Form, lanes: int, channels_last: int) -> Definition:
    find, load = _finder(lanes), _loader(lanes, channels_last)

    @staged
    def compute(g: Any, sums: Memory, inputs: Any, outputs: Any) -> None:
        total = sums + g.filter_height * g.filter_width * lanes
        for rows_from, place in _tiles(form, lanes, inputs, outputs):
            for band, is_first in bands_of(form, g):
                operands = rows_from(band), lambda i, j, place=place: place(i, j).read(lanes)
                add_to(sums + band * (form.taps * lanes), total, form, lanes, operands, is_first)

    def body(
        task: WeightProblem, g: Geometry, scratch: Scratch, regions: Regions, w: Window, out: Window,
        part: int, parts: int,
    ) -> None:  # fmt: skip
        use_widest_vectors()
        window = advance(scratch.memory, part * scratch.size)
        gradients = advance(window, w.rows * w.cols * lanes)
        each, blocks = (g.filter_height * g.filter_width + 1) * lanes, (g.channels + lanes - 1) // lanes
        starts, held, taken = local_array(int64, MOST_PLANES), (0, 0, -1, 0), (0, 0, -1, 0)
        for item in range(*share(task.batch * regions.down * regions.across * blocks, part, parts)):
            block, _, down, across = find(g, regions, item, starts)
            held = load(task.x, starts, window, w, _overlap(w, down, across), held)
            taken = load(
                task.gradient, advance(starts, lanes), gradients, out, _overlap(out, down, across), taken
            )
            compute((g, advance(task.sums, (part * blocks + block) * each), (window, w), (gradients, out)))

    return Definition(body, [*weight_records(form.dtype), *_more_records(form.dtype)])
