"""The tiles of NCHW on CUDA. A thread reads and writes its rows in aligned pieces."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ops.backend.codegen.staging import Integer, Memory, Reals, Scalar
from ops.depthwise.arithmetic import Factors, Form, Rows, Writer, convolved, finisher
from ops.depthwise.geometry import Geometry


class Pieces(NamedTuple):
    """The elements of an access."""

    input: int
    skew: int  # by which a window begins before one of the input's
    output: int


def pieces_of(form: Form, g: Geometry, aligned: int, output_aligned: int) -> Pieces:
    piece = math.gcd(g.width, form.across.start(form.across.outputs), aligned)
    return Pieces(piece, g.left % piece, math.gcd(g.out_width, form.across.outputs, output_aligned))


def tile_writer(
    form: Form, pieces: Pieces, task: Any, g: Any, plane: Scalar, col: Scalar
) -> tuple[Callable[[Scalar], None], Factors]:
    """A function that computes the tile at a row, and the weights that it reads."""
    bands, channel = (
        g.filter_height.short(),
        plane - plane.short() // g.out_channels.short() * g.out_channels.short(),
    )
    finish, inputs = finisher(form, task, channel, 1, 1), _inputs(form, pieces, task.x, g, col)
    write = sums_writer(form, pieces, task.output, g, col, finish)
    source = plane.short() // g.multiplier.short()

    def weights_from(band: Integer) -> Factors:
        first = task.weight + (channel * bands + band if form.banded else channel) * form.taps
        return functools.cache(lambda a, b: (first + (a * form.across.taps + b)).read(1))

    weights = weights_from(0)

    def write_tile(row: Scalar) -> None:
        chosen = weights_from if form.banded else lambda band: weights
        write(
            plane,
            row,
            convolved(form, bands, functools.partial(inputs, source, row), chosen, task.x.zeros(1)),
        )

    return write_tile, weights


def sums_writer(
    form: Form,
    pieces: Pieces,
    output: Memory,
    g: Any,
    col: Scalar,
    finish: Callable[[Reals], Reals] = lambda sums: sums,
) -> Writer:
    out_width, starts = g.out_width.short(), range(0, form.across.outputs, pieces.output)
    fitting = [(col + j).within(out_width) for j in starts]

    def write(plane: Scalar, row: Scalar, rows: Iterable[tuple[int, list[Reals]]]) -> None:
        corner = output + (plane * g.out_height + row) * g.out_width + col
        for i, sums in rows:
            line, inside = corner.skipping(i, out_width), (row + i).within(g.out_height.short())
            for j, fits in zip(starts, fitting, strict=True):
                (line + j).write(Reals.join([*map(finish, sums[j : j + pieces.output])]), inside & fits)

    return write


def weight_operands(
    form: Form, pieces: Pieces, task: Any, g: Any, channel: Scalar, col: Scalar
) -> Callable[[Scalar, Scalar, Integer], tuple[Rows, Factors]]:
    """The input and the gradient that `tap_sums` needs, by the tile's image and row and the filter's row."""
    inputs, places = _inputs(form, pieces, task.x, g, col), list(range(form.across.outputs))
    gradients = _columns(task.gradient, g.out_height, g.out_width, col, places, pieces.output)

    def operands(image: Scalar, row: Scalar, band: Integer) -> tuple[Rows, Factors]:
        plane = image * g.channels + channel
        lines = functools.cache(gradients(plane, row))
        return inputs(plane, row, band), lambda i, j: lines(i)(j)

    return operands


def _inputs(
    form: Form, pieces: Pieces, x: Memory, g: Any, col: Scalar
) -> Callable[[Scalar, Scalar, Integer], Rows]:
    """A tile's window, by its plane and row and the filter's row."""
    left = form.across.start(col) - g.left.short() + pieces.skew
    places = [place - pieces.skew for place in form.across.places()]
    columns = _columns(x, g.height, g.width, left, places, pieces.input, pieces.skew)
    return lambda plane, row, band: columns(
        plane, form.down.start(row) - g.top.short() + band * form.down.dilation
    )


def _columns(
    memory: Memory, height: Scalar, width: Scalar, left: Scalar, places: list[int], piece: int, skew: int = 0
) -> Callable[[Scalar, Scalar], Rows]:
    """Reads `places` past an aligned `left`, by the plane and the first row. Column 0 is `skew` before it."""
    spans = _spans(places, piece)
    fitting = [(left + start).within(width.short()) for start, _ in spans]
    lanes = [start + lane for start, count in spans for lane in range(count)]

    def rows(plane: Scalar, top: Scalar) -> Rows:
        corner = memory + (height * plane + top) * width + left

        def row_at(r: int) -> Callable[[int], Reals]:
            line, inside = corner.skipping(r, width.short()), (top + r).within(height.short())
            loads = zip(spans, fitting, strict=True)
            held = [(line + start).read(count, inside & fits) for (start, count), fits in loads]
            return lambda c: Reals.join(held).picked([lanes.index(c - skew)])

        return row_at

    return rows


def _spans(places: list[int], piece: int) -> list[tuple[int, int]]:
    """The first element and the count of the narrowest aligned loads, one a piece, that cover the places."""
    spans = []
    for _, group in itertools.groupby(places, lambda place: place // piece):
        low, *others = group
        count = 1 << (low ^ max(others, default=low)).bit_length()
        spans.append((low // count * count, count))
    return spans
