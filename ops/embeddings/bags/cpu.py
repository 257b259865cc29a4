"""CPU kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import float32, int64, uint32

from ops.backend import cpu
from ops.backend.codegen.loops import prefetch, share, use_widest_vectors
from ops.backend.codegen.memory import advance, array_like, as_halves, cast_like, local_array
from ops.backend.codegen.raw import read, write, write_part
from ops.backend.codegen.vectors import decode, encode, muladd, splat, times, unpack, unpack_float8
from ops.backend.layout import Definition, Pointer, helper, record, specialised
from ops.embeddings.bags.arithmetic import (
    PRUNED,
    Form,
    Lookup,
    Repair,
    Translation,
    add_codes,
    bag_bounds,
    clamped_offset,
    count_bad,
    entry_at,
    feature_of,
    is_counted,
    is_row,
    lookup_type,
    pooling_factor,
    repair_type,
    translate,
    translation_type,
)
from ops.embeddings.bags.layout import HEADER_BYTES, Entry, Group, Table
from ops.embeddings.quantize.arithmetic import scaling, write_trailer
from ops.embeddings.quantize.cpu import LANES, extremes, write_codes

# The fewest weights that repay a thread.
GRAIN = 1 << 16
TRANSLATED = 1 << 13  # and the fewest indices to remap
# Threads take bags in turns of at most this many, which evens out unequal tables.
TURN = 64
# Rows that are added in one pass over the sums, and how many indices ahead a row is asked for.
ROWS, AHEAD = 32, 32
# The sums that stay in registers while those rows are added.
VECTORS, WIDE = 2, 32
TILE = VECTORS * WIDE
BYTES_AT_4, BYTES_AT_2 = WIDE // 2, WIDE // 4  # of a vector's codes
PAIRS, FACTORS = LANES // 2, 2 * ROWS  # scales and biases: in a vector, and of all the rows
CACHE_LINE = 64


class Scratch(NamedTuple):
    sums: Pointer
    stride: int  # between the parts' sums


class Rows(NamedTuple):
    """Some of a bag's rows, with their weights."""

    starts: Pointer
    coming: Pointer  # the rows AHEAD indices later, which need not be valid
    factors: Pointer  # a scale and a bias for each
    size: int


_SCRATCH = record(Scratch, sums=torch.float32)


def repair(offsets: torch.dtype, device: torch.device, task: Repair) -> None:
    _repair(offsets)(1, *task)


def translation(indices: torch.dtype, offsets: torch.dtype, device: torch.device, task: Translation) -> None:
    _translate(indices, offsets)(cpu.count_parts(task.num_indices, TRANSLATED), *task)


def launcher(
    form: Form, device: torch.device, tables: tuple[Table, ...], groups: list[Group]
) -> Callable[..., None]:
    """Returns a function of the fields of `Lookup` before `entries`."""
    kernel, [group] = _lookup(form), groups
    stride = -(-max(table.dim for table in tables) // TILE) * TILE
    mean_dim = sum(table.dim for table in tables) // len(tables)

    def launch(*fields: int) -> None:
        task = Lookup._make((*fields, group.entries.data_ptr(), len(tables)))
        parts = cpu.count_parts((task.num_indices + task.batch * len(tables)) * mean_dim, GRAIN)
        sums = torch.empty(parts * stride, dtype=torch.float32, device=device)
        kernel(parts, *task, sums.data_ptr(), stride)

    return launch


@cpu.kernel
def _repair(offsets: torch.dtype) -> Definition:
    def body(task: Repair, part: int, parts: int) -> None:
        highest = warnings = 0
        for place in range(task.bags + 1):
            highest = max(highest, clamped_offset(task, place))
            task.repaired[place] = highest
            warnings += is_counted(task, place, highest)
        task.warnings[0] = 0
        count_bad(task, warnings)

    return Definition(body, [repair_type(offsets)])


@cpu.kernel
def _translate(indices: torch.dtype, offsets: torch.dtype) -> Definition:
    def body(task: Translation, part: int, parts: int) -> None:
        start, stop = share(task.num_indices, part, parts)
        feature, bad = feature_of(task, start), 0
        for place in range(start, stop):
            while feature + 1 < task.features and task.offsets[(feature + 1) * task.batch] <= place:
                feature += 1
            bad += translate(task, feature, place)
        count_bad(task, bad)

    return Definition(body, [translation_type(indices, offsets)])


@cpu.kernel
def _lookup(form: Form) -> Definition:
    output_bits = form.output_bits

    def body(task: Lookup, scratch: Scratch, part: int, parts: int) -> None:
        """A thread owns whole bags. The time goes on cache misses, so rows are asked for early."""
        use_widest_vectors()
        sums, bags, bad = advance(scratch.sums, part * scratch.stride), task.num_entries * task.batch, 0
        turn = max(1, min(TURN, bags // parts))
        for first in range(part * turn, bags, parts * turn):
            place, sample = divmod(first, task.batch)
            for _ in range(min(turn, bags - first)):
                entry = entry_at(task, place)
                start, stop = bag_bounds(task, entry, sample)
                bad += _add_bag(task, entry, start, stop, sums)
                factor, target = (
                    pooling_factor(task, stop - start),
                    advance(task.output, sample * task.output_width + entry.column),
                )
                if output_bits:
                    _write_quantized(sums, entry.dim, factor, target, output_bits)
                else:
                    _write_floats(sums, entry.dim, factor, target)
                place, sample = (place, sample + 1) if sample + 1 < task.batch else (place + 1, 0)
        count_bad(task, bad)

    return Definition(body, [lookup_type(form), _SCRATCH])


@helper
def _add_bag(task: Lookup, entry: Entry, start: int, stop: int, sums: Pointer) -> int:
    """Leaves the bag's sums in `sums`, and returns how many of its indices are bad."""
    use_widest_vectors()
    starts, coming = array_like(task.weights, ROWS), array_like(task.weights, ROWS)
    headers, weights = local_array(uint32, ROWS), local_array(float32, ROWS)
    factors = local_array(float32, FACTORS)
    table, bad, fresh = advance(task.weights, entry.start), 0, True
    while fresh or start < stop:
        size, end = 0, min(stop, start + ROWS)
        ahead = min(AHEAD, task.num_indices - end)
        for at in range(start, end):
            index = int64(task.indices[at])
            if not is_row(index, entry):
                if index == PRUNED:
                    continue
                index, bad = 0, bad + 1
            starts[size] = row = advance(table, index * entry.row_bytes)
            coming[size] = later = advance(table, task.indices[at + ahead] * entry.row_bytes)
            prefetch(later, 0)
            headers[size] = read(row, 0, HEADER_BYTES, 1)
            if task.weighted:
                weights[size] = task.sample_weights[at]
            size += 1

        # Each row's scale and bias, times its weight. A row of floats has a scale of 1.
        for first in range(0, size, PAIRS):
            pairs = decode(read(headers, first, PAIRS, 1), as_halves(headers))
            write(factors, 2 * first, encode(pairs if _is_coded(entry) else splat(1, LANES), factors), 1)
        if task.weighted:
            for place in range(size):
                factors[2 * place] *= weights[place]
                factors[2 * place + 1] *= weights[place]
        _add_rows(Rows(starts, coming, factors, size), entry, sums, fresh)
        start, fresh = end, False
    return bad


@helper
def _add_rows(rows: Rows, entry: Entry, sums: Pointer, fresh: bool) -> None:
    """Each step asks for the same bytes of a coming row, so the misses are spread over the arithmetic."""
    use_widest_vectors()
    tile = array_like(splat(0, WIDE), VECTORS)
    for column in range(0, entry.dim, TILE):
        for k in range(VECTORS):
            tile[k] = splat(0, WIDE) if fresh else decode(read(sums, column + k * WIDE, WIDE, 1), sums)
        last = (min(column + TILE, entry.dim) * entry.bits - 1 >> 3) + HEADER_BYTES * _is_coded(entry)
        if entry.bits == 4:
            _add_codes(tile, rows, column, last, 4, BYTES_AT_4)
        elif entry.exponent_bits:
            _add_float8(tile, rows, column, last, entry)
        elif entry.bits == 8:
            _add_codes(tile, rows, column, last, 8, WIDE)
        elif entry.bits == 2:
            _add_codes(tile, rows, column, last, 2, BYTES_AT_2)
        elif entry.bits == 16:
            _add_floats(tile, rows, column, last, as_halves(sums), 2)
        else:
            _add_floats(tile, rows, column, last, sums, 4)
        for k in range(VECTORS):
            write(sums, column + k * WIDE, encode(tile[k], sums), 1)


@specialised
def _add_codes(tile: Pointer, rows: Rows, column: int, last: int, bits: int, size: int) -> None:
    use_widest_vectors()
    for row in range(rows.size):
        prefetch(rows.coming[row], last)
        codes = advance(rows.starts[row], HEADER_BYTES + (column * bits >> 3))
        scale, bias = rows.factors[2 * row], rows.factors[2 * row + 1]
        for k in range(VECTORS):
            tile[k] = add_codes(tile[k], unpack(read(codes, k * size, size, 1), bits), scale, bias)


@specialised
def _add_floats(tile: Pointer, rows: Rows, column: int, last: int, like: Pointer, itemsize: int) -> None:
    use_widest_vectors()
    for row in range(rows.size):
        for line in range(TILE * itemsize // CACHE_LINE):
            prefetch(rows.coming[row], max(last - line * CACHE_LINE, 0))
        values = advance(cast_like(rows.starts[row], like), column)
        for k in range(VECTORS):
            tile[k] = muladd(decode(read(values, k * WIDE, WIDE, 1), like), rows.factors[2 * row], tile[k])


@helper
def _add_float8(tile: Pointer, rows: Rows, column: int, last: int, entry: Entry) -> None:
    use_widest_vectors()
    for row in range(rows.size):
        prefetch(rows.coming[row], last)
        for k in range(VECTORS):
            raw = read(rows.starts[row], column + k * WIDE, WIDE, 1)
            values = unpack_float8(raw, entry.exponent_bits, entry.exponent_bias)
            tile[k] = muladd(values, rows.factors[2 * row], tile[k])


@helper
def _is_coded(entry: Entry) -> bool:
    return entry.bits <= 8 and not entry.exponent_bits


@helper
def _write_floats(sums: Pointer, dim: int, factor: float, target: Pointer) -> None:
    use_widest_vectors()
    for column in range(0, dim, LANES):
        column = max(min(column, dim - LANES), 0)  # the last vector may overlap the one before it
        result = encode(times(decode(read(sums, column, LANES, 1), sums), factor), target)
        if dim >= LANES:
            write(target, column, result, 1)
        else:
            write_part(target, 0, result, dim)


@specialised
def _write_quantized(sums: Pointer, dim: int, factor: float, target: Pointer, bits: int) -> None:
    for column in range(dim):
        sums[column] *= factor
    low, high = extremes(sums, dim)
    bias, multiplier, trailer = scaling(low, high, dim, bits)
    write_codes(sums, target, dim, bias, multiplier, bits)
    write_trailer(target, dim, trailer, bits, 1)
