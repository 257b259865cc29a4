"""The arguments and the arithmetic that the CPU and CUDA kernels share.

Every kernel adds a result's products in the order of the filter's taps, each rounded once, so all give the
same values.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from numba import float32, float64

from ops.backend.codegen.floats import fma, narrow, widen
from ops.backend.codegen.staging import Integer, Reals, Scalar, staged
from ops.backend.layout import Pointer, helper, record
from ops.depthwise.geometry import Geometry

# Whether there is a scale, a shift and a ReLU.
Stages = tuple[bool, bool, bool]


class Problem(NamedTuple):
    x: Pointer
    weight: Pointer
    scale: Pointer
    shift: Pointer
    output: Pointer
    batch: int
    scaled: int
    shifted: int
    relu: int


class Form(NamedTuple):
    """What every tiled kernel is specialised on. Its filter is square."""

    dtype: torch.dtype
    size: int
    stride: int
    unroll: int
    cols: int


class Tiles(NamedTuple):
    down: int
    across: int
    rows: int  # of each


def records(dtype: torch.dtype, *more: Any) -> list[Any]:
    pointers = dict.fromkeys(("x", "weight", "scale", "shift", "output"), dtype)
    return [record(Problem, **pointers), *map(record, (Geometry, *more))]


def tiles_of(g: Geometry, rows: int, cols: int) -> Tiles:
    return Tiles(-(-g.out_height // rows), -(-g.out_width // cols), rows)


def sum_type(dtype: torch.dtype) -> Any:
    return float64 if dtype == torch.float64 else float32


@helper
def finished(task: Problem, total: float, channel: int, real: Any) -> Any:
    """A general kernel's stored result. `real` is the type of the sums."""
    scale = widen(task.scale[channel]) if task.scaled else real(1)
    value = fma(total, scale, widen(task.shift[channel]) if task.shifted else real(0))
    return narrow(real(0) if task.relu and value < real(0) else value, task.output)


def finisher(task: Any, channel: Integer, count: int, lanes: int) -> Callable[[Reals], Reals]:
    """The staged form of `finished`, for `count` channels, spread over `lanes`."""
    scaled, shifted, relu = (flag.nonzero() for flag in (task.scaled, task.shifted, task.relu))
    scale = spread((task.scale + channel).read(count, scaled).where(scaled, 1), count, lanes)
    shift = spread((task.shift + channel).read(count, shifted), count, lanes)
    floor = scale.filled(0).where(relu, -math.inf)
    return lambda sums: sums.muladd(scale, shift).at_least(floor)


def spread(values: Reals, count: int, lanes: int) -> Reals:
    """Repeats each of `count` values, to fill `lanes`."""
    return values.picked([lane * count // lanes for lane in range(lanes)])


def summed_rows(
    form: Form,
    row_at: Callable[[int], Callable[[int], Reals]],
    weight: Callable[[int, int], Reals],
    rereading: bool = False,
) -> Iterator[tuple[int, list[Reals]]]:
    """Each of `form.unroll` rows of sums, as soon as it is whole. `row_at(r)(c)` reads the window.

    A value is read once, and added to every sum that it is part of. `rereading` is for a CPU whose registers
    cannot hold the filter. It keeps LLVM to this order, where that would read all first, and spill it.
    """
    sums: dict[tuple[int, int], Reals] = {}
    for r in range(reach(form, form.unroll)):
        value_at, rows = row_at(r), _reached(form, r, form.unroll)
        for c in range(reach(form, form.cols)):
            value = value_at(c)
            for (i, a), (j, b) in itertools.product(rows, _reached(form, c, form.cols)):
                sums[i, j] = value.muladd(weight(a, b), sums.get((i, j)) or value.filled(0))
        if rereading:
            for (i, _), j in itertools.product(rows, range(form.cols)):
                sums[i, j].materialize()
        for i, a in rows:
            if a == form.size - 1:
                yield i, [sums.pop((i, j)) for j in range(form.cols)]


def reach(form: Form, outputs: int) -> int:
    return (outputs - 1) * form.stride + form.size


def _reached(form: Form, place: int, outputs: int) -> list[tuple[int, int]]:
    """The outputs whose windows hold `place`, each with its tap."""
    return [(i, place - i * form.stride) for i in range(outputs) if 0 <= place - i * form.stride < form.size]


def first_rows(
    form: Form, looped: bool, row: Scalar, tiles: Any, weight: Callable[[int, int], Reals]
) -> Iterator[Scalar]:
    """That of each unrolled step of a tile. `weight` is cached, and is read before any loop."""
    if not looped:
        yield row
        return
    for a, b in itertools.product(range(form.size), repeat=2):
        weight(a, b)
    for step in (tiles.rows.short() // form.unroll).steps():
        yield row + step * form.unroll


def channel_lanes(g: Geometry, most: int) -> tuple[int, int]:
    """Up to `most` output channels that make a vector, and the input channels that they read.

    The second is 0 with a multiplier of 1, which saves a division.
    """
    lanes = 1 << min(most, g.out_channels).bit_length() - 1
    while lanes % g.multiplier and g.multiplier % lanes:
        lanes //= 2
    return lanes, max(lanes // g.multiplier, 1) * (g.multiplier > 1)


def across_channels(form: Form, looped: bool, lanes: int, sources: int, rereading: bool = False) -> Any:
    """The tile of NHWC, on both devices. Each of its sums is a vector of neighbouring channels."""

    @staged
    def tile(task: Any, g: Any, tiles: Any, image: Scalar, channel: Scalar, row: Scalar, col: Scalar) -> None:
        channels, outputs, row, col = g.channels.short(), g.out_channels.short(), row.short(), col.short()
        row_step, out_step = g.width.short() * channels, g.out_width.short() * outputs
        weight = functools.lru_cache(0 if rereading else None)(
            lambda a, b: (task.weight + channel).skipping(a * form.size + b, outputs).read(lanes)
        )
        finish = finisher(task, channel, lanes, lanes)
        left = col * form.stride - g.left.short()
        in_cols = [(left + c).within(g.width.short()) for c in range(reach(form, form.cols))]
        out_cols = [(col + j).within(g.out_width.short()) for j in range(form.cols)]
        source = channel.short() // g.multiplier.short() if sources else channel

        for first in first_rows(form, looped, row, tiles, weight):
            top = first * form.stride - g.top.short()
            x = task.x + ((image * g.height + top) * g.width + left) * g.channels + source
            output = (
                task.output + ((image * g.out_height + first) * g.out_width + col) * g.out_channels + channel
            )

            def row_at(r: int, x: Any = x, top: Scalar = top) -> Callable[[int], Reals]:
                start, inside = x.skipping(r, row_step), (top + r).within(g.height.short())
                count = sources or lanes
                return lambda c: spread(
                    start.skipping(c, channels).read(count, inside & in_cols[c]), count, lanes
                )

            for i, sums in summed_rows(form, row_at, weight, rereading):
                start, inside = output.skipping(i, out_step), (first + i).within(g.out_height.short())
                for j, total in enumerate(sums):
                    start.skipping(j, outputs).write(finish(total), inside & out_cols[j])

    return tile
