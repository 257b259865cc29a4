"""CPU kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numba import float32, int32, uint64

from ops.backend import cpu
from ops.backend.codegen.loops import prefetch, share, use_widest_vectors
from ops.backend.codegen.memory import advance, array_like, local_array
from ops.backend.codegen.raw import finish_writes, read, read_part, write, write_part, write_past_caches
from ops.backend.codegen.vectors import (
    decode,
    encode,
    first_lanes,
    greater,
    least,
    lesser,
    most,
    muladd,
    unpack,
)
from ops.backend.layout import Definition, Pointer, helper, record, specialised
from ops.embeddings.quantize.arithmetic import (
    Form,
    Problem,
    Settings,
    code_bytes,
    codes_of,
    locate,
    problem_type,
    read_trailer,
    scaling,
    write_trailer,
)

LANES = 16
PAIR = 2 * LANES
# The most slices in a batch, and the values after which it takes no more.
BATCH, BATCH_VALUES = 16, 2048
# The fewest values that repay a thread.
GRAIN = 1 << 16
# How many elements ahead a pass asks for its input and its output.
AHEAD = 2560
# A result this large would not stay in the caches, and writing past them halves the traffic.
UNCACHED_BYTES = 32 << 20


class Output(NamedTuple):
    uncached: int


def launcher(
    form: Form, device: torch.device, dims: tuple[int, ...], settings: Settings, rows: int, misalignment: int
) -> Callable[[int, int], None]:
    """Returns a function of the addresses of the source and the target."""
    (restoring, dtype, bits), values = form, rows * sum(dims)
    rest = rows * len(dims), *settings
    if not restoring:
        return functools.partial(_launch, _quantize(dtype, bits), values, rest)
    uncached = values * dtype.itemsize >= UNCACHED_BYTES and not math.gcd(*dims) % LANES
    return functools.partial(_launch, _restore(dtype, bits), values, (*rest, uncached))


def _launch(kernel: cpu.Kernel, values: int, rest: Settings, source: int, target: int) -> None:
    kernel(cpu.count_parts(values, GRAIN), source, target, *rest)


@cpu.kernel
def _quantize(dtype: torch.dtype, bits: int) -> Definition:
    def body(task: Problem, part: int, parts: int) -> None:
        """A thread owns a range of slices, and takes it in batches that stay in L1 for their second pass.

        A slice's scale comes at the end of a long chain of steps, and a batch's chains overlap.
        """
        use_widest_vectors()
        sources, targets = array_like(task.source, BATCH), array_like(task.target, BATCH)
        dims, trailers = local_array(int32, BATCH), local_array(uint64, BATCH)
        lows, highs = local_array(float32, BATCH), local_array(float32, BATCH)
        biases, multipliers = local_array(float32, BATCH), local_array(float32, BATCH)
        start, stop = share(task.slices, part, parts)
        row, table = divmod(start, task.tables)
        while start < stop:
            size = values = 0
            while size < min(BATCH, stop - start) and values < BATCH_VALUES:
                sources[size], targets[size], dims[size] = locate(task, task.source, task.target, row, table)
                lows[size], highs[size] = extremes(sources[size], dims[size])
                size, values = size + 1, values + dims[size]
                row, table = (row, table + 1) if table + 1 < task.tables else (row + 1, 0)
            for i in range(size):
                biases[i], multipliers[i], trailers[i] = scaling(lows[i], highs[i], dims[i], bits)
            for i in range(size):
                write_codes(sources[i], targets[i], dims[i], biases[i], multipliers[i], bits)
                write_trailer(targets[i], dims[i], trailers[i], bits, 1)
            start += size

    return Definition(body, [problem_type(False, dtype)])


@cpu.kernel
def _restore(dtype: torch.dtype, bits: int) -> Definition:
    step = LANES * bits // 8

    def body(task: Problem, output: Output, part: int, parts: int) -> None:
        """A thread owns a range of slices."""
        use_widest_vectors()
        start, stop = share(task.slices, part, parts)
        row, table = divmod(start, task.tables)
        for _ in range(start, stop):
            floats, packed, dim = locate(task, task.target, task.source, row, table)
            scale, bias = read_trailer(packed, dim, bits, 1)
            whole = dim // LANES
            for i in range(whole):
                prefetch(packed, i * step + AHEAD)
                values = encode(muladd(unpack(read(packed, i * step, step, 1), bits), scale, bias), floats)
                if output.uncached:
                    write_past_caches(floats, i * LANES, values)
                else:
                    prefetch(floats, i * LANES + AHEAD // 4)
                    write(floats, i * LANES, values, 1)
            if dim % LANES:
                codes = read_part(packed, whole * step, step, code_bytes(dim, bits) - whole * step)
                values = encode(muladd(unpack(codes, bits), scale, bias), floats)
                write_part(floats, whole * LANES, values, dim % LANES)
            row, table = (row, table + 1) if table + 1 < task.tables else (row + 1, 0)
        finish_writes()

    return Definition(body, [problem_type(True, dtype), record(Output)])


@helper
def extremes(floats: Pointer, dim: int) -> Any:
    use_widest_vectors()
    if dim < LANES:
        values = _short(floats, dim)
        return least(lesser(values, math.inf)), most(greater(values, -math.inf))
    # The last vector may overlap the one before it.
    values = decode(read(floats, dim - LANES, LANES, 1), floats)
    low, high = lesser(values, math.inf), greater(values, -math.inf)
    for i in range((dim - 1) // LANES):
        values = decode(read(floats, i * LANES, LANES, 1), floats)
        low, high = lesser(values, low), greater(values, high)
    return least(low), most(high)


@specialised
def write_codes(
    floats: Pointer, packed: Pointer, dim: int, bias: float, multiplier: float, bits: int
) -> None:
    use_widest_vectors()
    done = 0
    while done + PAIR <= dim:
        prefetch(floats, done + AHEAD)
        prefetch(packed, (done + AHEAD) * bits >> 3)
        values = decode(read(floats, done, PAIR, 1), floats)
        write(packed, done * bits >> 3, codes_of(values, bias, multiplier, bits), 1)
        done += PAIR
    prefetch(floats, done + AHEAD)
    while done < dim:
        if dim >= LANES and not dim * bits & 15:
            done = min(done, dim - LANES)
            values = decode(read(floats, done, LANES, 1), floats)
            write(packed, done * bits >> 3, codes_of(values, bias, multiplier, bits), 1)
        else:
            codes = codes_of(_short(advance(floats, done), dim - done), bias, multiplier, bits)
            write_part(packed, done * bits >> 3, codes, code_bytes(dim, bits) - (done * bits >> 3))
        done += LANES


@helper
def _short(floats: Pointer, count: int) -> Any:
    """NaN pads the vector, since it has no part in the extremes and gets code 0."""
    return first_lanes(decode(read_part(floats, 0, LANES, count), floats), count)
