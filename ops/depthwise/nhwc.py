"""The tiles of NHWC, on both devices. Each of their sums is a vector of neighbouring channels."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ops.backend.codegen.staging import Condition, Integer, Memory, Reals, Scalar
from ops.depthwise.arithmetic import Axis, Factors, Form, Rows, convolved, finisher, spread
from ops.depthwise.geometry import Geometry


class Lanes(NamedTuple):
    """The output channels that make a vector, and the input channels that they read."""

    outputs: int
    sources: int = 0  # 0 with a multiplier of 1, which saves a division


def lanes_of(g: Geometry, most: int) -> Lanes:
    lanes = 1 << min(most, g.out_channels).bit_length() - 1
    while lanes % g.multiplier and g.multiplier % lanes:
        lanes //= 2
    return Lanes(lanes, max(lanes // g.multiplier, 1) * (g.multiplier > 1))


class Columns:
    """Some columns of a tensor's images, from one channel on. An `interior` tile needs no tests."""

    def __init__(
        self,
        memory: Memory,
        sizes: tuple[Scalar, ...],
        channel: Scalar,
        left: Scalar,
        places: list[int],
        interior: bool,
    ) -> None:
        self._memory, self._sizes, self._channel, self._left = memory, sizes, channel, left
        self._interior = interior
        _, width, channels = (size.short() for size in sizes)
        self._steps = width * channels, channels
        self._inside = {c: (left + c).within(width) for c in places}

    def at(self, image: Scalar, top: Scalar) -> Callable[[int], Callable[[int], tuple[Memory, Condition]]]:
        """The place of each pixel, by its row and then its column, and whether it is in the image."""
        (height, width, channels), (down, across) = self._sizes, self._steps
        corner = self._memory + ((image * height + top) * width + self._left) * channels + self._channel

        def row_at(r: int) -> Callable[[int], tuple[Memory, Condition]]:
            line, inside = corner.skipping(r, down), (top + r).within(height.short())
            return lambda c: (line.skipping(c, across), self._interior or inside & self._inside[c])

        return row_at

    def write(
        self, image: Scalar, top: Scalar, rows: Iterable[tuple[int, Iterable[Reals]]], offset: Integer = 0
    ) -> None:
        pixels = self.at(image, top)
        for i, values in rows:
            line = pixels(i)
            for j, value in enumerate(values):
                place, inside = line(j)
                place.write(value, inside, offset)

    def rows(self, image: Scalar, top: Scalar, count: int, lanes: int, offset: Integer = 0) -> Rows:
        pixels = self.at(image, top)

        def row_at(r: int) -> Callable[[int], Reals]:
            row = pixels(r)

            def value_at(c: int) -> Reals:
                place, inside = row(c)
                return spread(place.read(count, inside, offset), count, lanes)

            return value_at

        return row_at


def input_columns(
    x: Memory, g: Any, across: Axis, channel: Scalar, col: Scalar, interior: bool = False
) -> Columns:
    left = across.start(col) - g.left.short()
    return Columns(x, (g.height, g.width, g.channels), channel, left, list(across.places()), interior)


def output_columns(
    output: Memory, g: Any, across: Axis, channel: Scalar, col: Scalar, interior: bool = False
) -> Columns:
    sizes = g.out_height, g.out_width, g.out_channels
    return Columns(output, sizes, channel, col, list(range(across.outputs)), interior)


def tile_writer(
    form: Form, lanes: Lanes, task: Any, g: Any, image: Scalar, first: Scalar, col: Scalar,
    offset: Integer = 0, rereading: bool = False, interior: bool = False,
) -> tuple[Callable[[Scalar], None], Factors]:  # fmt: skip
    """A function that computes the tile at a row, and the weights that it reads.

    Its channels begin at `first + offset`. A CPU loops over `offset`, and finds the pixels' addresses once.
    """
    channel, outputs = first + offset, g.out_channels.short()
    finish = finisher(form, task, channel, lanes.outputs, lanes.outputs)
    source, shifted = first, offset
    if lanes.sources:
        source = first.short() // g.multiplier.short()
        shifted = offset if isinstance(offset, int) else channel // g.multiplier - source
    inputs = input_columns(task.x, g, form.across, source, col, interior)
    results = output_columns(task.output, g, form.across, first, col, interior)

    def weights_from(band: Integer) -> Factors:
        start = task.weight + channel + g.out_channels * band * form.taps
        return functools.lru_cache(0 if rereading else None)(
            lambda a, b: start.skipping(a * form.across.taps + b, outputs).read(lanes.outputs)
        )

    weights = weights_from(0)

    def write_tile(row: Scalar) -> None:
        top = form.down.start(row) - g.top.short()

        def rows_from(band: Integer) -> Rows:
            lowered = top + band * form.down.dilation
            rows = inputs.rows(image, lowered, lanes.sources or lanes.outputs, lanes.outputs, shifted)
            return _rounded(rows, task.weight) if form.wide == "x" else rows

        zero, bands = task.x.zeros(lanes.outputs), g.filter_height.short()
        chosen = weights_from if form.banded else lambda band: weights
        found = convolved(form, bands, rows_from, chosen, zero, rereading)
        results.write(image, row, ((i, map(finish, sums)) for i, sums in found), offset)

    return write_tile, weights


def _rounded(rows: Rows, like: Memory) -> Rows:
    def row_at(r: int) -> Callable[[int], Reals]:
        row = rows(r)
        return lambda c: like.rounded(row(c))

    return row_at


def weight_operands(
    form: Form, lanes: int, task: Any, g: Any, channel: Scalar, col: Scalar, offset: Integer = 0
) -> Callable[[Scalar, Scalar, Integer], tuple[Rows, Factors]]:
    """The input and the gradient that `tap_sums` needs, by the tile's image and row and the filter's row."""
    inputs = input_columns(task.x, g, form.across, channel, col)
    gradients = output_columns(task.gradient, g, form.across, channel, col)

    def operands(image: Scalar, row: Scalar, band: Integer) -> tuple[Rows, Factors]:
        top = form.down.start(row) - g.top.short() + band * form.down.dilation
        lines = functools.cache(gradients.rows(image, row, lanes, lanes, offset))
        return inputs.rows(image, top, lanes, lanes, offset), lambda i, j: lines(i)(j)

    return operands
