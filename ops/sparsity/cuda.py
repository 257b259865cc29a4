"""CUDA kernels. In the fast ones a thread owns an 8x8 block, and a warp 32 rows of 64 columns.

A warp then reads whole lines, and writes whole sectors of the matrix and of its transpose. Where the input is
column-major, it owns 64 rows of 32 columns.
"""

from typing import Any, NamedTuple

import torch
from numba import cuda, float32, int64, uint32
from torch import Tensor

from ops.backend import cuda as backend
from ops.backend.codegen.bit_ops import Word, read_words, write_words
from ops.backend.codegen.floats import bits_of
from ops.backend.codegen.memory import advance, local_array
from ops.backend.codegen.staging import Memory, Scalar, staged
from ops.backend.codegen.warp import lane_index, thread_index
from ops.backend.layout import Definition, helper
from ops.sparsity import blocks
from ops.sparsity.arithmetic import (
    Factors,
    Forms,
    Grid,
    View,
    expand_group,
    forms_of,
    grid_of,
    key_type,
    nibble_of,
    rank_of,
    records,
    scaled,
    view_of,
)
from ops.sparsity.layout import SIDE, Rule, nibble_at, padded
from ops.sparsity.selection import tag, tile_mask

THREADS = 128
BLOCKS_PER_SM = 4
# The rows of a block of threads.
HEIGHT = THREADS * 64 // SIDE


class Place(NamedTuple):
    row: int
    col: int


def choose(x: Tensor, masks: Tensor, rule: Rule) -> None:
    if _can_rank(x):
        _launch(_compress(x.dtype, rule, 0, ""), x, *grid_of(masks, x), *view_of(x) * 2, 0, 0, 0)
    else:
        _choose(x.dtype, rule).on(x.device.index, -(-masks.numel() // THREADS))(
            *grid_of(masks, x), *view_of(x)
        )


def compress(
    x: Tensor,
    masks: Tensor,
    rule: Rule | None,
    plain: Tensor,
    transposed: Tensor | None,
    step: str = "",
    saved: Tensor | None = None,
) -> None:
    """With a rule it writes `masks`, and without one it reads them.

    `step` is "gelu", or "gelu_backward" with GELU's input as `saved`. It comes after the ranking.
    """
    if rule and not _can_rank(x):
        choose(x, masks, rule)
        rule = None
    x, saved = _in_words(x), None if saved is None else _in_words(saved)
    kernel = _compress(x.dtype, rule, 1 + (transposed is not None), step)
    views = *view_of(x), *view_of(x if saved is None else saved)
    _launch(kernel, x, *grid_of(masks, x), *views, *forms_of(plain, transposed))


def apply(x: Tensor, masks: Tensor, output: Tensor, factors: tuple[float, float]) -> None:
    fields = *grid_of(masks, x), *view_of(x), *view_of(output), *factors
    flips = [not _has_words(one) for one in (x, output)]
    if all(not flip or _has_words(one.t()) for one, flip in zip((x, output), flips, strict=True)):
        _launch(_apply(x.dtype, *flips, factors != (0, 1)), x, *fields)
    else:
        _apply_any(x.dtype).on(x.device.index, -(-x.numel() // THREADS))(*fields)


def add_masked(x: Tensor, masks: Tensor, total: Tensor) -> bool:
    """Adds what `x` keeps to `total`, unless the two are unlike or not in words."""
    is_alike = (x.shape, x.dtype, x.device) == (total.shape, total.dtype, total.device)
    if not (is_alike and _has_words(x) and _has_words(total)):
        return False
    _launch(_add_masked(x.dtype), x, *grid_of(masks, x), *view_of(x), *view_of(total))
    return True


def expand(plain: Tensor, output: Tensor) -> None:
    groups = len(output) * -(-output.shape[1] // 4)
    fields = 0, *output.shape, *forms_of(plain, None), *view_of(output)
    _expand().on(output.device.index, -(-groups // THREADS))(*fields)


def fuses(x: Tensor) -> bool:
    """Whether `compress` takes a `step`."""
    return x.dtype.itemsize == 2


def _has_words(x: Tensor) -> bool:
    """Whether each row is whole, aligned pieces of eight 16-bit elements."""
    down, across = x.stride()
    return x.dtype.itemsize == 2 and across == 1 and not (down % 8 or x.shape[1] % 8 or x.data_ptr() % 16)


def _can_rank(x: Tensor) -> bool:
    """The fast kernel reads a missing cell as zero, which must not compete with a real one."""
    return _has_words(x) and not len(x) % 4


def _in_words(x: Tensor) -> Tensor:
    if _has_words(x):
        return x
    copy = x.new_zeros(len(x), -(-x.shape[1] // 8) * 8)
    copy[:, : x.shape[1]] = x
    return copy


def _launch(kernel: backend.Kernel, x: Tensor, *fields: float) -> None:
    rows, cols = x.shape
    kernel.on(x.device.index, -(-rows // HEIGHT) * padded(cols) // SIDE)(*fields)


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _compress(dtype: torch.dtype, rule: Rule | None, directions: int, step: str) -> Definition:
    @staged
    def work(grid: Any, x: Any, saved: Any, place: Any, words: Memory, lane: Scalar, *targets: Any) -> None:
        block = _read(grid, x, place)
        if rule:
            masks = blocks.ranked(block, rule, x.at)
            write_words(words, masks)
        else:
            masks = read_words(words, 2)
        if step == "gelu":
            block = blocks.mapped(blocks.gelu, x.at, block)
        elif step:
            block = blocks.mapped(blocks.gelu_backward, x.at, block, _read(grid, saved, place))
        block = blocks.masked(block, masks)
        for flipped, (values, width, nibbles) in enumerate(targets[:directions]):
            if flipped:
                block, masks = blocks.transposed(block), blocks.transposed_masks(masks)
            rows, groups = blocks.packed(block, masks)
            for row, pairs in enumerate(rows):
                write_words(values.skipping(row, width.short()), pairs)
            bits = (0, 4) if flipped else (3, 1)
            for half, word in enumerate(blocks.interleaved(groups, Word.of(lane), *bits)):
                write_words(nibbles + 16 * half, [word])

    def body(grid: Grid, x: View, saved: View, forms: Forms) -> None:
        place, height, width = _place(grid, False), padded(grid.rows), padded(grid.cols)
        if place.row < height:
            plain = _target(forms.plain, place.row, place.col, height, width)
            transposed = _target(forms.transposed, place.col, place.row, width, height)
            work((grid, x, saved, place, _mask_words(grid, place), lane_index(), plain, transposed))

    return Definition(body, records(dtype, Grid, View, View, Forms))


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _apply(dtype: torch.dtype, column_major_x: bool, column_major_output: bool, scales: bool) -> Definition:
    @staged
    def work(grid: Any, x: Any, output: Any, place: Any, words: Memory, *factors: Scalar) -> None:
        masks = read_words(words, 2)
        block = (
            blocks.transposed(_read(*_flipped(grid, x, place))) if column_major_x else _read(grid, x, place)
        )
        pruned, kept = map(Word.of, factors)
        block = blocks.scaled(block, masks, pruned, kept, x.at) if scales else blocks.masked(block, masks)
        if column_major_output:
            block, (grid, output, place) = blocks.transposed(block), _flipped(grid, output, place)
        for row, (line, inside) in zip(block, _lines(grid, output, place), strict=True):
            write_words(line, row, inside)

    def body(grid: Grid, x: View, output: View, factors: Factors) -> None:
        place, pruned, kept = _place(grid, column_major_x), _bits(factors.pruned), _bits(factors.kept)
        if place.row < grid.rows:
            work((grid, x, output, place, _mask_words(grid, place), pruned, kept))

    return Definition(body, records(dtype, Grid, View, View, Factors))


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _add_masked(dtype: torch.dtype) -> Definition:
    name, ones = ("f16x2", 0x3C003C00) if dtype == torch.float16 else ("bf16x2", 0x3F803F80)

    @staged
    def work(grid: Any, x: Any, total: Any, place: Any, words: Memory) -> None:
        """It writes only what it has read itself."""
        masks, whole, before = read_words(words, 2), _read(grid, x, place), _read(grid, total, place)
        rows = zip(blocks.masked(whole, masks), before, _lines(grid, total, place), strict=True)
        for kept, earlier, (line, inside) in rows:
            sums = [a.ptx(f"fma.rn.{name}", ones, b) for a, b in zip(kept, earlier, strict=True)]
            write_words(line, sums, inside)

    def body(grid: Grid, x: View, total: View) -> None:
        place = _place(grid, False)
        if place.row < grid.rows:
            work((grid, x, total, place, _mask_words(grid, place)))

    return Definition(body, records(dtype, Grid, View, View))


def _lines(grid: Any, view: Any, place: Any) -> list[tuple[Memory, Scalar]]:
    """The address of each row of a block, and whether the matrix has it."""
    corner, inside = view.at + view.down * place.row + place.col, place.col.short().within(grid.cols.short())
    rows = [(place.row + row).short().within(grid.rows.short()) & inside for row in range(8)]
    return [(corner + view.down * row, wanted) for row, wanted in enumerate(rows)]


def _read(grid: Any, view: Any, place: Any) -> blocks.Block:
    return [read_words(line, 4, inside) for line, inside in _lines(grid, view, place)]


def _flipped(grid: Any, view: Any, place: Any) -> tuple[Grid, View, Place]:
    return Grid(grid.masks, grid.cols, grid.rows), View(view.at, view.across, view.down), Place(*place[::-1])


@helper
def _place(grid: Grid, tall: bool) -> Place:
    block, across = uint32(cuda.blockIdx.x), uint32(padded(grid.cols) // SIDE)
    down = uint32(block // across)
    thread = cuda.threadIdx.x
    row, col = thread & -8, 8 * (thread & 7)
    if tall:
        row, col = thread & 64 | (thread & 28) << 1, thread & 32 | (thread & 3) << 3
    return Place(int64(down) * HEIGHT + row, int64(uint32(block - down * across)) * SIDE + col)


@helper
def _mask_words(grid: Grid, place: Place) -> Any:
    return advance(grid.masks, (place.row >> 3) * (padded(grid.cols) >> 2) + (place.col >> 2))


@helper
def _target(form: Any, row: int, col: int, height: int, width: int) -> Any:
    """Where a block's values go, the step between their rows, and where `interleaved`'s first word goes."""
    nibble = nibble_at(row & ~8 | row >> 3 & 1 | col >> 3 & 2, (col & ~16) >> 2, width)
    return (
        advance(form, row * width + col >> 1),
        width >> 1,
        advance(form, (height * width >> 1) + (nibble >> 2)),
    )


@helper
def _bits(factor: float) -> Any:
    return int64(bits_of(float32(factor))) if factor else 0


@backend.kernel(THREADS)
def _choose(dtype: torch.dtype, rule: Rule) -> Definition:
    (key, shift), mask_of, absolute = key_type(dtype), tile_mask(rule.order), int(rule.absolute)

    def body(grid: Grid, x: View) -> None:
        """For any strides and sides, and for float. A thread owns a word of the mask."""
        strip, group = divmod(thread_index(THREADS), padded(grid.cols) >> 2)
        if 8 * strip < padded(grid.rows):
            keys, word = local_array(key, 16), 0
            for half in range(2):
                for cell in range(16):
                    row, col, rank = 8 * strip + 4 * half + (cell >> 2), 4 * group + (cell & 3), 0
                    if row < grid.rows and col < grid.cols:
                        rank = rank_of(x.at[row * x.down + col * x.across], absolute)
                    keys[cell] = rank << shift | tag(cell)
                word |= int64(mask_of(keys, 1)) << 16 * half
            grid.masks[thread_index(THREADS)] = word

    return Definition(body, records(dtype, Grid, View))


@backend.kernel(THREADS)
def _apply_any(dtype: torch.dtype) -> Definition:
    def body(grid: Grid, x: View, output: View, factors: Factors) -> None:
        """For any strides and sides, and for float. A thread owns an element."""
        row, col = divmod(thread_index(THREADS), grid.cols)
        if row < grid.rows:
            kept = nibble_of(grid, row, col >> 2) >> (col & 3) & 1
            value = scaled(x.at, row * x.down + col * x.across, kept, factors)
            output.at[row * output.down + col * output.across] = value

    return Definition(body, records(dtype, Grid, View, View, Factors))


@backend.kernel(THREADS)
def _expand() -> Definition:
    def body(grid: Grid, forms: Forms, output: View) -> None:
        """A thread owns a group."""
        row, group = divmod(thread_index(THREADS), grid.cols + 3 >> 2)
        if row < grid.rows:
            expand_group(grid, forms, output, row, group)

    return Definition(body, records(torch.uint16, Grid, Forms, View))
