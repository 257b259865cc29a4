"""The arguments and the arithmetic that the CPU and CUDA kernels share.

Every kernel adds a result's products in the order of the filter's taps, each rounded once, so all give the
same values. Both gradients are convolutions too: the input's is one over the upsampled gradient, and the
weight's is one whose filter is the gradient.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from numba import float32, float64

from ops.backend.codegen.floats import fma, narrow, widen
from ops.backend.codegen.staging import Integer, Reals, Scalar
from ops.backend.layout import Pointer, helper, record
from ops.depthwise.activations import STAGED
from ops.depthwise.geometry import Geometry
from ops.depthwise.tiling import Tile, is_banded

# A value of a window, by its row and then its column; and one of a filter.
Rows = Callable[[int], Callable[[int], Reals]]
Factors = Callable[[int, int], Reals]
# Writes rows of sums, given their tile's image or plane, and its row.
Writer = Callable[[Scalar, Scalar, Iterable[tuple[int, list[Reals]]]], None]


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


class WeightProblem(NamedTuple):
    """`sums` has one for each tap and then the gradient's own, for each of several parts of the batch."""

    x: Pointer
    gradient: Pointer
    sums: Pointer
    batch: int


class Axis(NamedTuple):
    """One direction of a tile."""

    outputs: int
    stride: int
    taps: int
    dilation: int = 1
    upsampling: int = 1
    phase: int = 0  # of the upsampled window's first place, between two of the input's

    def places(self) -> dict[int, list[tuple[int, int]]]:
        """Those of the window that are read, in order, with each output that reads one and its tap."""
        found: dict[int, list[tuple[int, int]]] = {}
        for output, tap in itertools.product(range(self.outputs), range(self.taps)):
            place, between = divmod(output * self.stride + tap * self.dilation + self.phase, self.upsampling)
            if not between:
                found.setdefault(place, []).append((output, tap))
        return dict(sorted(found.items()))

    def reach(self) -> int:
        return max(self.places(), default=0) + 1

    def start(self, output: Any) -> Any:
        """Where the window of a tile's first output begins, in the padded input."""
        return output * self.stride if self.upsampling == 1 else output // self.upsampling

    def swapped(self) -> "Axis":
        """The same products, summed for each tap."""
        return Axis(self.taps, self.dilation, self.outputs, self.stride)


class Form(NamedTuple):
    """What every tiled kernel is specialised on."""

    dtype: torch.dtype
    down: Axis
    across: Axis
    banded: bool = False  # `down` has one tap, and the kernel loops over the filter's rows
    activation: str = ""
    flipped: bool = False
    wide: str = ""  # as in `Stages`

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps


class Tiles(NamedTuple):
    down: int
    across: int
    rows: int  # of each


def form_of(dtype: torch.dtype, g: Geometry, tile: Tile, activation: str = "") -> Form:
    rows = 1 if is_banded(g) else g.filter_height
    down = Axis(tile.unroll, g.stride_down, rows, g.dilation_down, g.upsampling_down, g.phase_down)
    across = Axis(
        tile.cols, g.stride_across, g.filter_width, g.dilation_across, g.upsampling_across, g.phase_across
    )
    return Form(
        dtype, down, across, is_banded(g), activation if activation in STAGED else "", bool(g.flipped)
    )


def records(dtype: torch.dtype, *more: Any, wide: str = "") -> list[Any]:
    pointers = {
        name: torch.float32 if name == wide else dtype for name in ("x", "weight", "scale", "shift", "output")
    }
    return [record(Problem, **pointers), *map(record, (Geometry, *more))]


def weight_records(dtype: torch.dtype, *more: Any) -> list[Any]:
    problem = record(WeightProblem, x=dtype, gradient=dtype, sums=sum_dtype(dtype))
    return [problem, *map(record, (Geometry, *more))]


def tiles_of(g: Geometry, rows: int, cols: int) -> Tiles:
    return Tiles(-(-g.out_height // rows), -(-g.out_width // cols), rows)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def sum_type(dtype: torch.dtype) -> Any:
    return float64 if dtype == torch.float64 else float32


@helper
def write_one_output(task: Problem, g: Geometry, index: int, real: Any) -> None:
    """The general kernels' work. `real` is the type of the sums."""
    if g.channels_last:
        rest, channel = divmod(index, g.out_channels)
        rest, col = divmod(rest, g.out_width)
        image, row = divmod(rest, g.out_height)
        first, step = image * g.height * g.width * g.channels + channel // g.multiplier, g.channels
        tap, tap_step = channel, g.out_channels
    else:
        rest, col = divmod(index, g.out_width)
        rest, row = divmod(rest, g.out_height)
        channel = rest % g.out_channels
        first, step = rest // g.multiplier * g.height * g.width, 1
        tap, tap_step = channel * g.filter_height * g.filter_width, 1
    if g.flipped:
        tap, tap_step = tap + (g.filter_height * g.filter_width - 1) * tap_step, -tap_step
    total = real(0)
    for a in range(g.filter_height):
        r = row * g.stride_down + a * g.dilation_down - g.top
        for b in range(g.filter_width):
            c = col * g.stride_across + b * g.dilation_across - g.left
            inside = 0 <= r < g.height and 0 <= c < g.width
            value = widen(task.x[first + (r * g.width + c) * step]) if inside else real(0)
            total = fma(value, widen(task.weight[tap]), total)
            tap += tap_step
    scale = widen(task.scale[channel]) if task.scaled else real(1)
    total = fma(total, scale, widen(task.shift[channel]) if task.shifted else real(0))
    task.output[index] = narrow(real(0) if task.relu and total < real(0) else total, task.output)


def finisher(form: Form, task: Any, channel: Integer, count: int, lanes: int) -> Callable[[Reals], Reals]:
    """Scales, shifts and activates the sums of `count` channels, spread over `lanes`."""
    scaled, shifted, relu = (flag.nonzero() for flag in (task.scaled, task.shifted, task.relu))
    scale = spread((task.scale + channel).read(count, scaled).where(scaled, 1), count, lanes)
    shift = spread((task.shift + channel).read(count, shifted), count, lanes)
    if form.activation:
        return lambda sums: STAGED[form.activation](sums.muladd(scale, shift))
    floor = scale.filled(0).where(relu, -math.inf)
    return lambda sums: sums.muladd(scale, shift).at_least(floor)


def spread(values: Reals, count: int, lanes: int) -> Reals:
    """Repeats each of `count` values, to fill `lanes`."""
    return values.picked([lane * count // lanes for lane in range(lanes)])


def summed_rows(
    down: Axis, across: Axis, rows: Rows, factor: Factors, start: Factors, rereading: bool = False
) -> Iterator[tuple[int, list[Reals]]]:
    """Each row of a tile's sums, as soon as it is whole.

    A value is read once, and added to every sum that it is part of. `rereading` is for a CPU whose registers
    cannot hold the filter. It keeps LLVM to this order, where that would read all first, and spill it.
    """
    sums: dict[tuple[int, int], Reals] = {}
    places, cols = down.places(), range(across.outputs)
    last = {i: r for r, links in places.items() for i, _ in links}
    for r, links in places.items():
        value_at = rows(r)
        for c, sideways in across.places().items():
            value = value_at(c)
            for (i, a), (j, b) in itertools.product(links, sideways):
                sums[i, j] = value.muladd(factor(a, b), sums.get((i, j)) or start(i, j))
        for (i, _), j in itertools.product(links if rereading else (), cols):
            if (i, j) in sums:
                sums[i, j].materialize()
        for i, _ in links:
            if last[i] == r:
                yield i, [sums.get((i, j)) or start(i, j) for j in cols]
    for i in sorted(set(range(down.outputs)) - set(last)):
        yield i, [start(i, j) for j in cols]


def oriented(form: Form, weight: Factors) -> Factors:
    """A filter, or a band of it, in the order in which it meets the window."""
    if not form.flipped:
        return weight
    return lambda a, b: weight(form.down.taps - 1 - a, form.across.taps - 1 - b)


def convolved(
    form: Form,
    bands: Scalar,
    rows: Callable[[Integer], Rows],
    weights: Callable[[Integer], Factors],
    zero: Reals,
    rereading: bool = False,
) -> Iterator[tuple[int, list[Reals]]]:
    """`summed_rows` over a whole filter. `rows` and `weights` begin at a given row of the filter."""
    down, across = form.down, form.across
    if not form.banded:
        return summed_rows(down, across, rows(0), oriented(form, weights(0)), lambda i, j: zero, rereading)

    def add_band(band: Scalar, sums: list[Reals]) -> list[Reals]:
        factor = oriented(form, weights(bands - band - 1 if form.flipped else band))
        found = summed_rows(
            down, across, rows(band), factor, lambda i, j: sums[i * across.outputs + j], rereading
        )
        return [total for _, row in found for total in row]

    sums = bands.folded(add_band, [zero] * (down.outputs * across.outputs))
    return enumerate(sums[first : first + across.outputs] for first in range(0, len(sums), across.outputs))


def tap_sums(
    form: Form, rows: Rows, gradient: Factors, start: Callable[[int], Reals], rereading: bool = False
) -> Iterator[tuple[int, Reals]]:
    """What a tile adds to `start(tap)` for each tap of `form`, and then for the gradient's own sum."""
    down, across, total = form.down.swapped(), form.across.swapped(), [start(form.taps)]
    seen: dict[tuple[int, int], Reals] = {}

    def factor(i: int, j: int) -> Reals:
        if (i, j) not in seen:
            seen[i, j] = gradient(i, j)
            total[0] += seen[i, j]
        return seen[i, j]

    for a, sums in summed_rows(
        down, across, rows, factor, lambda a, b: start(a * across.outputs + b), rereading
    ):
        yield from enumerate(sums, a * across.outputs)
    yield form.taps, total[0]
