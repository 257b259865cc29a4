"""The arguments and the arithmetic that the CPU and CUDA kernels share.

A slice is one table's part of one row.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
from numba import float32, int32, uint16, uint32, uint64

from ops.backend.codegen.floats import bits_of, float32_from, half_bits, half_from
from ops.backend.codegen.memory import advance
from ops.backend.codegen.raw import read, write
from ops.backend.codegen.vectors import minus, pack, times
from ops.backend.layout import Pointer, helper, record, specialised

# What a kernel is specialised on: whether it restores, the dtype of the floats, and the bits.
Form: TypeAlias = tuple[bool, torch.dtype, int]
# The fields of `Problem` from `float_stride` on, which do not change from batch to batch.
Settings: TypeAlias = tuple[int, ...]

# FBGEMM's, on the CPU.
EPSILON = 1e-8


class Problem(NamedTuple):
    source: Pointer
    target: Pointer
    slices: int
    float_stride: int
    packed_stride: int
    tables: int
    starts: Pointer  # see `layout.starts`; unused where all tables are alike
    dim: int  # of every table, or -1
    width: int  # the bytes of such a table


def problem_type(restoring: bool, dtype: torch.dtype) -> Any:
    source, target = (torch.uint8, dtype) if restoring else (dtype, torch.uint8)
    return record(Problem, source=source, target=target, starts=torch.int64)


@helper
def locate(task: Problem, floats: Pointer, packed: Pointer, row: int, table: int) -> Any:
    """A slice's floats, its bytes and its dimension."""
    column, byte, dim = table * task.dim, table * task.width, task.dim
    if task.dim < 0:
        column, byte = task.starts[2 * table], task.starts[2 * table + 1]
        dim = task.starts[2 * table + 2] - column
    return (
        advance(floats, row * task.float_stride + column),
        advance(packed, row * task.packed_stride + byte),
        int32(dim),
    )


@helper
def code_bytes(dim: int, bits: int) -> Any:
    return int32(dim if bits == 8 else (dim * bits + 15) >> 4 << 1)


@helper
def scaling(low: float, high: float, dim: int, bits: int) -> Any:
    """The bias, what takes a value less the bias to its code, and the bytes of the scale and bias."""
    if not dim:
        low = high = float32(0)
    if bits == 8:
        span = high - low
        trailer = uint64(bits_of(span / float32(255))) | uint64(bits_of(low)) << uint64(32)
        return low, float32(255) / (span + float32(EPSILON)), trailer
    bias_bits = half_bits(low)
    bias = half_from(bias_bits)
    scale_bits = half_bits((high - bias) / float32((1 << bits) - 1))
    if half_from(scale_bits) == 0:
        scale_bits = half_bits(float32(1))
    return bias, float32(1) / half_from(scale_bits), uint64(scale_bits) | uint64(bias_bits) << uint64(16)


@specialised
def codes_of(values: Any, bias: float, multiplier: float, bits: int) -> Any:
    return pack(times(minus(values, bias), multiplier), bits)


@specialised
def write_trailer(packed: Pointer, dim: int, trailer: int, bits: int, alignment: int) -> None:
    if bits == 8:
        write(packed, dim, trailer, alignment)
    else:
        write(packed, code_bytes(dim, bits), uint32(trailer), alignment)


@specialised
def read_trailer(packed: Pointer, dim: int, bits: int, alignment: int) -> Any:
    """The scale and the bias."""
    if bits == 8:
        return float32_from(read(packed, dim, 4, alignment)), float32_from(
            read(packed, dim + 4, 4, alignment)
        )
    return halves_in(read(packed, code_bytes(dim, bits), 4, alignment))


@helper
def halves_in(word: int) -> Any:
    return half_from(uint16(word)), half_from(uint16(word >> 16))
