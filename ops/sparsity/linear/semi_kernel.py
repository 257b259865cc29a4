"""The CPU kernels of 2:4 layers, plain and quantised.

A vector has a lane for each group of a step of columns. So inputs and restored weights are dealt: a step is a
vector for each place in a group, or in bfloat16 for each two places. A thread takes bands of 16 outputs,
since a cache line of positions is 32 columns of a band.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import float32, uint32

from ops.backend import cpu as backend
from ops.backend.codegen.floats import bits_of, float32_from, narrow, widen
from ops.backend.codegen.loops import share, use_widest_vectors
from ops.backend.codegen.staging import Integers, Memory, Reals, Scalar, staged
from ops.backend.layout import Definition, Pointer, helper, record

LANES = 16 if backend.has_avx512() else 8
STEP, BAND = 4 * LANES, 16
LINE_BYTES, LINE_COLUMNS = 64, 32

_GROUPS = 0, 2, 4, 6, 1, 3, 5, 7  # the byte of each, in a line's eight for a row
_UPPER = -1 << 16


class Input(NamedTuple):
    x: Pointer
    dealt: Pointer
    rows: int
    inputs: int
    width: int  # padded


class Weight(NamedTuple):
    values: Pointer
    high: Pointer  # the upper halves of float32 values
    positions: Pointer
    scales: Pointer
    scratch: Pointer  # for each thread, a band's scales. Their own rows are a power of two apart, or nearly
    width: int
    height: int  # padded
    runs: int  # of inputs that share a scale
    size: int  # of a run


class Product(NamedTuple):
    x: Pointer  # dealt
    bias: Pointer
    output: Pointer
    has_bias: int
    rows: int
    outputs: int


class Panel(NamedTuple):
    dealt: Pointer
    first_band: int
    bands: int


class Form(NamedTuple):
    kind: str
    dtype: torch.dtype
    has_whole_steps: bool  # in each run


@backend.kernel
def deal(dtype: torch.dtype, into: torch.dtype, is_rounded: bool) -> Definition:
    """If it `is_rounded`, a row becomes the codes of `codes.of_input` times their scale."""
    is_narrow = dtype == torch.bfloat16  # of the 16-bit formats, only it is kept through the division

    @staged
    def shuffle(task: Any, start: Scalar) -> None:
        """Of 32-bit words."""
        each = into.itemsize  # in a group
        words = [each * group + place for place in range(each) for group in range(LANES)]
        (task.dealt + start).write_integers((task.dealt + start).integers(len(words), 32, words))

    def body(task: Input, part: int, parts: int) -> None:
        use_widest_vectors()
        for row in range(*share(task.rows, part, parts)):
            source, target, scale, inverse = row * task.inputs, row * task.width, float32(1), float32(1)
            if is_rounded:
                largest = uint32(0)  # magnitudes order as their bits do, with NaN highest
                for column in range(task.inputs):
                    largest = max(largest, bits_of(abs(widen(task.x[source + column]))))
                scale = float32_from(largest) / float32(127)
                scale = widen(narrow(float32(1e-5) if scale < float32(1e-5) else scale, task.x))
                inverse = widen(narrow(float32(1) / scale, task.x)) if is_narrow else float32(1) / scale
            for column in range(task.width):
                value = widen(task.x[source + column]) if column < task.inputs else float32(0)
                if is_rounded:
                    value = widen(narrow(value * inverse, task.x)) if is_narrow else value * inverse
                    value = min(max(np.rint(value), float32(-127)), float32(127)) * scale
                task.dealt[target + column] = narrow(value, task.dealt)
            for start in range(target, target + task.width, STEP):
                shuffle((task, start))

    return Definition(body, [record(Input, x=dtype, dealt=into)])


@backend.kernel
def multiply(form: Form, tile_rows: int) -> Definition:
    """One row picks its inputs by the positions. Several share the work of putting the values in place."""
    pairs = 2 if tile_rows == 1 or backend.has_avx512() else 1

    @staged
    def tile(weight: Any, task: Any, part: Scalar, band: Scalar, turn: Scalar, row: Scalar) -> None:
        scales = weight.scratch + part * weight.runs * BAND
        rows = [(row + i).at_most(task.rows - 1) for i in range(tile_rows)]  # the last row may be done again
        lines = [turn * pairs + pair for pair in range(pairs)]

        def add_step(step: Scalar, sums: list[Reals]) -> list[Reals]:
            _prefetch(form, weight, band + 1, step, turn, 2 * pairs)
            starts = [task.x + i * weight.width + step * STEP for i in rows]
            xs = [[(start + place * LANES).read(LANES) for place in range(4)] for start in starts]
            totals, new = iter(sums), []
            for kept in _kept(form, weight, scales, band, step, lines):
                factors = kept.values if tile_rows == 1 else kept.in_place()
                for x in xs:
                    total = next(totals)
                    for value, factor in zip(kept.picked(x) if tile_rows == 1 else x, factors, strict=True):
                        total = value.muladd(factor, total)
                    new.append(total)
            return new

        zeros = [task.x.read(LANES).filled(0)] * (2 * pairs * tile_rows)
        sums = iter((weight.width // STEP).folded(add_step, zeros))
        for line in (line + half for line in lines for half in (0, BAND // 2)):
            output = band * BAND + line
            exists = output.within(task.outputs)
            bias = (task.bias + output).read(1, exists & task.has_bias.nonzero())
            scale = (scales + line).read(1) if form.kind == "int8" else bias.filled(1)
            for i in rows:
                (task.output + i * task.outputs + output).write(
                    next(sums).total().muladd(scale, bias), exists
                )

    def body(weight: Weight, task: Product, part: int, parts: int) -> None:
        use_widest_vectors()
        for band in range(*share(-(-task.outputs // BAND), part, parts)):
            _fetch_scales(weight, band, part)
            for row in range(0, task.rows, tile_rows):
                for turn in range(BAND // 2 // pairs):
                    tile((weight, task, part, band, turn, row))

    return Definition(body, [_WEIGHT, record(Product, x=torch.float32, bias=form.dtype, output=form.dtype)])


@backend.kernel
def restore(form: Form, into: torch.dtype) -> Definition:
    @staged
    def two_rows(weight: Any, panel: Any, part: Scalar, number: Scalar, line: Scalar) -> None:
        scales, band = weight.scratch + part * weight.runs * BAND, panel.first_band + number
        for step in (weight.width // STEP).steps():
            _prefetch(form, weight, band + 1, step, line, 2)
            for half, kept in zip(
                (0, BAND // 2), _kept(form, weight, scales, band, step, [line]), strict=True
            ):
                if form.kind == "int8":
                    scale = (scales + line + half).read(1).picked([0] * LANES)
                    kept = kept._replace(values=[one * scale for one in kept.values])
                target = panel.dealt + (number * BAND + line + half) * weight.width + step * STEP
                for k, words in enumerate(_dealt(form, kept, into)):
                    (target + STEP // into.itemsize * k).write_integers(words.bits())

    def body(weight: Weight, panel: Panel, part: int, parts: int) -> None:
        use_widest_vectors()
        for number in range(*share(panel.bands, part, parts)):
            _fetch_scales(weight, panel.first_band + number, part)
            for line in range(BAND // 2):
                two_rows((weight, panel, part, number, line))

    return Definition(body, [_WEIGHT, record(Panel, dealt=into)])


class _Kept(NamedTuple):
    """One step of a row. A group's first value is at 0, 1 or 2, and its second at 1, 2 or 3."""

    values: Sequence[Reals]
    bits: Sequence[Integers]  # the two of each position, each moved to the sign

    def picked(self, x: Sequence[Reals]) -> list[Reals]:
        odd, late, second_odd, second_late = self.bits
        return [
            late.choose(x[2], odd.choose(x[1], x[0])),
            second_late.choose(second_odd.choose(x[3], x[2]), x[1]),
        ]

    def in_place(self) -> list[Reals]:
        (first, second), (odd, late, second_odd, second_late) = self.values, self.bits
        zero = first.filled(0)
        return [
            (odd | late).choose(zero, first),
            odd.choose(first, second_late.choose(zero, second)),
            late.choose(first, second_odd.choose(zero, second)),
            (second_odd & second_late).choose(second, zero),
        ]


def _dealt(form: Form, kept: _Kept, dtype: torch.dtype) -> list[Reals]:
    """In bfloat16, a lane has the bits of two values."""
    if dtype == torch.float32:
        return kept.in_place()
    if form.kind != "semi":  # to nearest, and a tie away from zero
        kept = kept._replace(values=[(one.bits() + 0x8000 & _UPPER).as_reals() for one in kept.values])
    words = [one.bits() for one in kept.in_place()]
    return [(words[place + 1] | words[place] >> 16).as_reals() for place in (0, 2)]


def _kept(
    form: Form, weight: Any, scales: Memory, band: Scalar, step: Scalar, lines: Sequence[Scalar]
) -> Iterator[_Kept]:
    """Those rows of the band, each followed by the row eight below, whose positions share its bytes."""
    for line in lines:
        word = Integers.join(
            [(one + line * 8).integers(8, 8, _GROUPS) for one in _positions(weight, band, step)]
        )
        for half in (0, BAND // 2):
            start = ((band * BAND + line + half) * weight.width + step * STEP) // 4 * _group_bytes(form)
            values = _values(form, weight, start)
            if form.kind == "int4":
                scale = _scales(form, weight, scales + line + half, step)
                values = [one.muladd(scale, scale * scale.filled(-8)) for one in values]
            yield _Kept(values, [word << 31 - half // 2 - bit for bit in range(4)])


def _values(form: Form, weight: Any, start: Scalar) -> list[Reals]:
    words = (weight.values + start).integers(LANES, 8 * _group_bytes(form))
    if form.kind == "int4":
        return [(words & 15).reals(), (words >> 4).reals()]
    if form.kind == "int8":
        return [(words << 24).top(8).reals(), (words << 16).top(8).reals()]
    if form.dtype == torch.float16:
        both = words.halves(weight.values.context)
        return [both.picked(range(place, 2 * LANES, 2)) for place in (0, 1)]
    if form.dtype == torch.bfloat16:
        return [(words << 16).as_reals(), (words & _UPPER).as_reals()]
    high = (weight.high + start).integers(LANES, 32)
    return [(high << 16 | words & 0xFFFF).as_reals(), (high & _UPPER | words >> 16).as_reals()]


def _scales(form: Form, weight: Any, scales: Memory, step: Scalar) -> Reals:
    """The padding has the last run's."""

    def of_group(group: int) -> Reals:
        run: Scalar = ((step * STEP + 4 * group) // weight.size).at_most(weight.runs - 1)
        return (scales + run * BAND).read(1)

    return (
        of_group(0).picked([0] * LANES)
        if form.has_whole_steps
        else Reals.join([*map(of_group, range(LANES))])
    )


def _positions(weight: Any, band: Scalar, step: Scalar) -> list[Memory]:
    """The lines that `layout.nibble_at` gives."""
    count = STEP // LINE_COLUMNS
    first = (band // 4 * (weight.width // LINE_COLUMNS) + step * count) * 4 + band - band // 4 * 4
    return [weight.positions + (first + 4 * line) * LINE_BYTES for line in range(count)]


def _prefetch(form: Form, weight: Any, band: Scalar, step: Scalar, turn: Scalar, rows: int) -> None:
    """A band's values are contiguous. Each step of so many rows fetches as much of it as it reads itself."""
    for line in _positions(weight, band, step):
        line.prefetch()
    each = rows * LANES * _group_bytes(form)
    start = (
        band * weight.width * (BAND // 4 * _group_bytes(form)) + (turn * (weight.width // STEP) + step) * each
    )
    for plane in (weight.values, weight.high)[: 1 + (form[:2] == ("semi", torch.float32))]:
        for offset in range(0, each, LINE_BYTES):
            (plane + start + offset).prefetch()


def _group_bytes(form: Form) -> int:
    return {"semi": 4, "int8": 2, "int4": 1}[form.kind]


@helper
def _fetch_scales(weight: Weight, band: int, part: int) -> None:
    for run in range(weight.runs):
        for line in range(BAND):
            place = run * weight.height + band * BAND + line
            weight.scratch[(part * weight.runs + run) * BAND + line] = weight.scales[place]


_BYTES = dict.fromkeys(("values", "high", "positions"), torch.uint8)
_WEIGHT = record(Weight, scales=torch.float32, scratch=torch.float32, **_BYTES)
