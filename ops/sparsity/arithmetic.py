"""The arguments and the element-wise arithmetic that the CPU kernels share with the general CUDA kernels."""

from typing import Any, NamedTuple

import torch
from numba import float32, int64, uint32, uint64
from torch import Tensor

from ops.backend.codegen.floats import bits_of, narrow, widen
from ops.backend.layout import Pointer, helper, record
from ops.sparsity.layout import nibble_at, padded, positions
from ops.sparsity.selection import TAG_BITS, tag

for _function in (nibble_at, padded, positions, tag):
    helper(_function)

_SIGN, _INFINITY = 1 << 31, 0x7F800000


class Grid(NamedTuple):
    masks: Pointer
    rows: int
    cols: int


class View(NamedTuple):
    at: Pointer
    down: int
    across: int


class Forms(NamedTuple):
    """The compressed matrix and its transpose."""

    plain: Pointer
    transposed: Pointer
    has_transposed: int


class Factors(NamedTuple):
    pruned: float
    kept: float


def records(dtype: torch.dtype, *kinds: Any) -> list[Any]:
    pointers = dict.fromkeys(("at", "plain", "transposed"), dtype)
    return [record(kind, masks=torch.int32, **pointers) for kind in kinds]


def grid_of(masks: Tensor, x: Tensor) -> tuple[int, ...]:
    return masks.data_ptr(), *x.shape


def view_of(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *x.stride()


def forms_of(plain: Tensor, transposed: Tensor | None) -> tuple[int, ...]:
    return plain.data_ptr(), 0 if transposed is None else transposed.data_ptr(), transposed is not None


def key_type(dtype: torch.dtype) -> tuple[Any, int]:
    """With a rank's shift. A 16-bit float leaves room for the tag in the low bits of its float32."""
    return (uint64, TAG_BITS) if dtype == torch.float32 else (uint32, 0)


@helper
def rank_of(stored: Any, absolute: int) -> Any:
    """An integer in the order of the values. NaN is highest, both zeros are equal, and no value is 0."""
    bits = int64(uint32(bits_of(widen(stored))))
    size = min(bits & ~_SIGN, _INFINITY + (1 << TAG_BITS))
    return _SIGN - size if (bits >= _SIGN) & (absolute == 0) & (size <= _INFINITY) else _SIGN + size


@helper
def nibble_of(grid: Grid, row: int, group: int) -> Any:
    """The bits of a group's kept elements."""
    return int64(grid.masks[(row >> 3) * (padded(grid.cols) >> 2) + group]) >> 4 * (row & 7) & 15


@helper
def scaled(x: Pointer, place: int, kept: int, factors: Factors) -> Any:
    """A factor of 0 gives 0, even from an infinity."""
    factor = float32(factors.kept if kept else factors.pruned)
    return narrow(widen(x[place]) * factor if factor else float32(0), x)


@helper
def expand_group(grid: Grid, forms: Forms, output: View, row: int, group: int) -> None:
    """`output` is row-major."""
    cols = padded(grid.cols)
    number, first = nibble_at(row, group, cols), (row * cols >> 1) + 2 * group
    nibble = int64(forms.plain[(padded(grid.rows) * cols >> 1) + (number >> 2)]) >> 4 * (number & 3)
    for place in range(4):
        if 4 * group + place < grid.cols:
            second = place == nibble >> 2 & 3
            value = forms.plain[first + second] * (second | (place == nibble & 3))
            output.at[row * output.down + 4 * group + place] = value
