"""CUDA kernels. A group of 1 to 32 lanes owns one slice, and a lane takes four values, a piece, at a time.

A piece is the widest access that a dimension of 300 allows. Where a dimension, a stride or the address does
not allow even that, the kernels go an element at a time.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numba import cuda, int64, uint32

from ops.backend import cuda as backend
from ops.backend.codegen.memory import array_like
from ops.backend.codegen.raw import read
from ops.backend.codegen.vectors import (
    greater,
    least,
    lesser,
    most,
    muladd,
    splat,
    unpack,
)
from ops.backend.codegen.warp import WARP, group_extremes, kept_in_registers, thread_index
from ops.backend.layout import Definition, Pointer, helper, record
from ops.embeddings.quantize.arithmetic import (
    Form,
    Problem,
    Settings,
    codes_of,
    locate,
    problem_type,
    read_trailer,
    scaling,
)
from ops.embeddings.quantize.pieces import (
    PIECE,
    code_alignment,
    finish_slice,
    pieces_in,
    read_piece,
    write_codes,
    write_piece,
)

THREADS = 128
BLOCKS_PER_SM = 4
# Pieces that a lane has in flight, and keeps in registers.
HELD = 5


class Groups(NamedTuple):
    log_lanes: int


_GROUPS = record(Groups)


def launcher(
    form: Form, device: torch.device, dims: tuple[int, ...], settings: Settings, rows: int, misalignment: int
) -> Callable[[int, int], None]:
    """Returns a function of the addresses of the source and the target."""
    restoring, dtype, bits = form
    if restoring:
        stride, unit = settings[1], code_alignment(bits)
    else:
        stride, unit = settings[0] * dtype.itemsize, PIECE * dtype.itemsize
    aligned = not (math.gcd(*dims) % PIECE or math.gcd(stride, misalignment) % unit)
    pieces = -(-sum(dims) // (len(dims) * PIECE))
    log_lanes, slices = (min(max(-(-pieces // HELD), 1), WARP) - 1).bit_length(), rows * len(dims)
    kernel = (_restore if restoring else _quantize)(dtype, bits, aligned)
    return kernel.on(device.index, -(-(slices << log_lanes) // THREADS), slices, *settings, log_lanes)


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _quantize(dtype: torch.dtype, bits: int, aligned: bool) -> Definition:
    float_alignment = PIECE * dtype.itemsize if aligned else 1
    alignment = code_alignment(bits) if aligned else 1

    def body(task: Problem, groups: Groups) -> None:
        """A slice of up to HELD pieces a lane is read once. The rest of a longer one is read twice."""
        floats, packed, dim, first, lanes = _place(task, groups, task.source, task.target)
        pieces = pieces_in(dim)
        held = array_like(splat(math.nan, PIECE), HELD)
        low, high = splat(math.inf, PIECE), splat(-math.inf, PIECE)
        if dim:
            # Reading the last piece again, in place of a branch, keeps all the loads in flight.
            for k in range(HELD):
                held[k] = read_piece(
                    floats, min(uint32(first + k * lanes), uint32(pieces - 1)), dim, float_alignment
                )
            low, high = lesser(held[0], math.inf), greater(held[0], -math.inf)
            for k in range(1, HELD):
                low, high = lesser(held[k], low), greater(held[k], high)
        piece = uint32(first + HELD * lanes)
        while piece < pieces:
            values = read_piece(floats, piece, dim, float_alignment)
            low, high, piece = lesser(values, low), greater(values, high), uint32(piece + lanes)

        lowest, highest = group_extremes(least(low), most(high), lanes)
        bias, multiplier, trailer = scaling(lowest, highest, dim, bits)
        for k in range(HELD):
            codes = codes_of(held[k], bias, multiplier, bits)
            if uint32(first + k * lanes) < pieces:
                write_codes(packed, uint32(first + k * lanes), dim, codes, bits, alignment)
        piece = uint32(first + HELD * lanes)
        while piece < pieces:
            codes = codes_of(read_piece(floats, piece, dim, float_alignment), bias, multiplier, bits)
            write_codes(packed, piece, dim, codes, bits, alignment)
            piece = uint32(piece + lanes)
        if not first:
            finish_slice(packed, dim, trailer, bits, alignment)

    return Definition(body, [problem_type(False, dtype), _GROUPS])


@backend.kernel(THREADS, BLOCKS_PER_SM)
def _restore(dtype: torch.dtype, bits: int, aligned: bool) -> Definition:
    float_alignment = PIECE * dtype.itemsize if aligned else 1
    alignment = code_alignment(bits) if aligned else 1
    size = PIECE * bits // 8
    piece_alignment = min(size, alignment)

    def body(task: Problem, groups: Groups) -> None:
        """A lane asks for the scale, the bias and HELD pieces of codes before it uses any."""
        floats, packed, dim, first, lanes = _place(task, groups, task.target, task.source)
        pieces = pieces_in(dim)
        scale, bias = read_trailer(packed, dim, bits, alignment)
        while first < pieces:
            # A piece that is not whole reaches into the trailer, which is there to be read.
            held = array_like(read(packed, int64(first) * size, size, piece_alignment), HELD)
            for k in range(1, HELD):
                piece = min(uint32(first + k * lanes), uint32(pieces - 1))
                held[k] = read(packed, int64(piece) * size, size, piece_alignment)
            for k in range(HELD):
                if uint32(first + k * lanes) < pieces:
                    values = muladd(unpack(held[k], bits), scale, bias)
                    write_piece(floats, uint32(first + k * lanes), dim, values, float_alignment)
            first = uint32(first + HELD * lanes)

    return Definition(body, [problem_type(True, dtype), _GROUPS])


@helper
def _place(task: Problem, groups: Groups, floats: Pointer, packed: Pointer) -> Any:
    """This group's slice, this lane's first piece, and a group's lanes. Spare groups redo the last slice."""
    thread, shift = thread_index(THREADS), groups.log_lanes & 7
    index, tables = uint32(min(thread >> shift, task.slices - 1)), uint32(task.tables)
    row = uint32(index // tables) if tables > 1 else index
    floats, packed, dim = locate(task, floats, packed, int64(row), int64(uint32(index - row * tables)))
    lanes = uint32(1 << shift)
    return (
        kept_in_registers(floats),
        kept_in_registers(packed),
        dim,
        uint32(cuda.threadIdx.x & (lanes - 1)),
        lanes,
    )
