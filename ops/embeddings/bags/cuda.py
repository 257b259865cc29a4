"""CUDA kernels."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numba import cuda, float32, int32, int64, uint32

from ops.backend import cuda as backend
from ops.backend.codegen.floats import float32_from
from ops.backend.codegen.memory import advance, array_like, as_halves, local_array
from ops.backend.codegen.raw import read, read_if, write
from ops.backend.codegen.vectors import (
    decode,
    encode,
    first_lanes,
    greater,
    least,
    lesser,
    most,
    muladd,
    place_values,
    splat,
    times,
    unpack,
    unpack_float8,
    unpack_subnormal,
)
from ops.backend.codegen.warp import (
    WARP,
    from_lane,
    group_extremes,
    kept_in_registers,
    lane_index,
    running_max,
    shared_array,
    thread_index,
)
from ops.backend.layout import Definition, Pointer, helper, record
from ops.backend.runtime.plans import MOST_BATCHES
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
from ops.embeddings.bags.layout import BLOCK_THREADS, HEADER_BYTES, Group, Table, chunk_bytes, header_bytes
from ops.embeddings.quantize.arithmetic import codes_of, halves_in, scaling
from ops.embeddings.quantize.pieces import (
    PIECE,
    code_alignment,
    finish_slice,
    pieces_in,
    write_codes,
    write_piece,
)


class Occupancy(NamedTuple):
    blocks: int  # on a multiprocessor
    rows: int  # that a thread has in flight


# By whether bags are split. Those have few threads, which must each keep more rows in flight.
OCCUPANCY = {False: Occupancy(3, 4), True: Occupancy(2, 8)}
# Floats between two threads' sums in shared memory, so that they start in different banks.
GAP = 4
# Subnormal codes times scales in the first unit give sums in the second, each times its code's place value.
SCALE_UNIT, SUM_UNIT = 2.0**100, 2.0 ** (100 - 149)
INVERSE = -1
# Bags of this mean length are split, until a launch has so many threads or a part so few indices. These are
# fixed, so that every GPU adds in the same order.
LONG_BAG, MOST_SPLIT_THREADS, SHORTEST_PART = 128, 1 << 16, 32

REPAIR_THREADS = 128
MOST_REPAIR_WARPS = 1024


class Blocks(NamedTuple):
    chunks: int  # the threads of a bag, or of each of its parts
    bags: int  # in a block
    log_parts: int
    log_lanes: int  # those of a bag's threads that write its result


class Spans(NamedTuple):
    highest: Pointer  # of each warp's offsets
    span: int  # the offsets that each warp owns


_BLOCKS, _SPANS = record(Blocks), record(Spans, highest=torch.int32)


def repair(offsets: torch.dtype, device: torch.device, task: Repair) -> None:
    span = -(-(task.bags + 1) // (MOST_REPAIR_WARPS * WARP)) * WARP
    blocks = -(-(task.bags + 1) // (span * REPAIR_THREADS // WARP))
    highest = torch.empty(MOST_REPAIR_WARPS, dtype=torch.int32, device=device)
    for kernel in (_find_highest(offsets), _repair(offsets)):
        kernel.on(device.index, blocks)(*task, highest.data_ptr(), span)


def translation(indices: torch.dtype, offsets: torch.dtype, device: torch.device, task: Translation) -> None:
    _translate(indices, offsets).on(device.index, -(-task.num_indices // BLOCK_THREADS))(*task)


def launcher(
    form: Form, device: torch.device, tables: tuple[Table, ...], groups: list[Group]
) -> Callable[..., None]:
    """Returns a function of the fields of `Lookup` before `entries`."""
    aligned = not any(table.dim % PIECE for table in tables)
    sizes_of = operator.itemgetter(*map(Lookup._fields.index, ("num_indices", "batch", "weighted")))

    @functools.lru_cache(MOST_BATCHES)
    def launches(batch: int, weighted: bool, most_parts: int) -> list[Callable[..., None]]:
        found = []
        for group in groups:
            entries, slots = len(group.entries), BLOCK_THREADS // group.chunks
            parts = min(most_parts, slots, MOST_SPLIT_THREADS // (entries * batch * group.chunks))
            log_parts = max(parts.bit_length() - 1, 0)
            lanes = min(group.chunks << log_parts, WARP)
            blocks = Blocks(group.chunks, slots >> log_parts, log_parts, lanes.bit_length() - 1)
            kernel = _lookup(form, group.bits, group.is_float8, weighted, aligned, log_parts > 0)
            count = -(-entries * batch // blocks.bags)
            found.append(kernel.on(device.index, count, group.entries.data_ptr(), entries, *blocks))
        return found

    def launch(*fields: int) -> None:
        indices, batch, weighted = sizes_of(fields)
        length = indices // (batch * len(tables))
        for one in launches(batch, bool(weighted), length // SHORTEST_PART if length >= LONG_BAG else 1):
            one(*fields)

    return launch


@functools.cache
def _lookup(
    form: Form, bits: int, is_float8: bool, weighted: bool, aligned: bool, split: bool
) -> backend.Kernel:
    choices = form, bits, is_float8, weighted, aligned, split
    return backend.Kernel(_pool, choices, BLOCK_THREADS, OCCUPANCY[split].blocks)


def _pool(form: Form, bits: int, is_float8: bool, weighted: bool, aligned: bool, split: bool) -> Definition:
    size, output_bits, coded = chunk_bytes(bits), form.output_bits, bits <= 8 and not is_float8
    lanes, header_lanes = 8 * size // bits, 8 * header_bytes(bits, is_float8) // bits
    # Scaled sums are exact for any float16 scale and bias, but a sample's weight could overflow them.
    in_place = coded and not weighted
    shared_floats, in_flight = BLOCK_THREADS * (lanes + GAP), OCCUPANCY[split].rows
    alignment = (
        (code_alignment(output_bits) if output_bits else PIECE * form.output.itemsize) if aligned else 1
    )

    def body(task: Lookup, blocks: Blocks) -> None:
        """A thread adds up one chunk of each row of a bag, in registers, with several rows in flight.

        It needs no other thread for that, so a bag takes only as many as its rows have chunks. The sums then
        go through shared memory, to be written, or quantised, by neighbouring lanes. A `split` bag has such
        threads for each of its parts, and those of the first add the others' sums to theirs.
        """
        shared = shared_array(float32, shared_floats)
        local = int32(uint32(cuda.threadIdx.x) // uint32(blocks.chunks))
        chunk = uint32(cuda.threadIdx.x - local * blocks.chunks)
        log_parts = blocks.log_parts & 15 if split else 0
        part = local & ((1 << log_parts) - 1)
        live, entry, sample = _bag(task, blocks, local >> log_parts)
        skipped = 0 if entry.first_byte else header_lanes
        is_used = live and chunk * lanes < skipped + entry.dim
        if is_used:
            at, stop = bag_bounds(task, entry, sample)
            factor = pooling_factor(task, int32(stop - at))
            if split:
                length = max(stop - at, 0)
                at, stop = at + (length * part >> log_parts), at + (length * (part + 1) >> log_parts)
            table, own = (
                kept_in_registers(advance(task.weights, entry.start)),
                uint32(entry.first_byte + chunk * size),
            )
            indices, left = advance(task.indices, at), int32(stop - at)
            sample_weights = advance(task.sample_weights, at)
            sums, bad = splat(0, lanes), uint32(0)
            index, weight, header = (
                local_array(task.indices, in_flight),
                local_array(float32, in_flight),
                local_array(uint32, in_flight),
            )
            held = array_like(read_if(table, 0, size, False), in_flight)
            for k in range(in_flight):
                index[k] = indices[k] if k < left else PRUNED
            while left > 0:
                # What is not read is zero, and adds nothing.
                for k in range(in_flight):
                    wanted, good = index[k] != PRUNED, is_row(index[k], entry)
                    bad = uint32(bad + (wanted and not good))
                    row = advance(table, int64(uint32(index[k] if good else 0)) * uint32(entry.row_bytes))
                    held[k] = read_if(row, own, size, wanted)
                    if coded:
                        header[k] = read_if(row, 0, HEADER_BYTES, wanted)
                    weight[k] = float32_from(read_if(sample_weights, k, 1, wanted)) if weighted else 1
                indices, sample_weights = advance(indices, in_flight), advance(sample_weights, in_flight)
                for k in range(in_flight):
                    index[k] = indices[k] if k + in_flight < left else PRUNED
                for k in range(in_flight):
                    if k < left:
                        scale, bias = halves_in(header[k]) if coded else (weight[k], weight[k])
                        if in_place:
                            biases = times(place_values(lanes, bits, 1), bias * float32(SUM_UNIT))
                            codes = unpack_subnormal(held[k], bits)
                            sums = add_codes(sums, codes, scale * float32(SCALE_UNIT), biases)
                        elif coded:
                            sums = add_codes(sums, unpack(held[k], bits), weight[k] * scale, weight[k] * bias)
                        elif is_float8:
                            values = unpack_float8(held[k], entry.exponent_bits, entry.exponent_bias)
                            sums = muladd(values, weight[k], sums)
                        else:
                            values = (
                                decode(held[k], as_halves(shared)) if bits == 16 else decode(held[k], shared)
                            )
                            sums = muladd(values, weight[k], sums)
                left = int32(left - in_flight)
            if in_place:
                sums = times(times(sums, place_values(lanes, bits, INVERSE)), 1 / SUM_UNIT)
            write(shared, cuda.threadIdx.x * (lanes + GAP), encode(times(sums, factor), shared), 16)
            if not own:
                count_bad(task, bad)
        cuda.syncthreads()
        if split:
            if is_used and not part:
                total = splat(0, lanes)
                for other in range(1 << log_parts):
                    place = (cuda.threadIdx.x + other * blocks.chunks) * (lanes + GAP)
                    total = muladd(decode(read(shared, place, lanes, 16), shared), float32(1), total)
                write(shared, cuda.threadIdx.x * (lanes + GAP), encode(total, shared), 16)
            cuda.syncthreads()

        step = uint32(1 << (blocks.log_lanes & 7))
        local, first = cuda.threadIdx.x >> (blocks.log_lanes & 7), uint32(cuda.threadIdx.x & (step - 1))
        live, entry, sample = _bag(task, blocks, local)
        dim, skipped = int32(entry.dim if live else 0), 0 if entry.first_byte else header_lanes
        target = kept_in_registers(advance(task.output, sample * task.output_width + entry.column))
        before = uint32((local << log_parts) * blocks.chunks * lanes + skipped)
        if output_bits:
            low, high, piece = splat(math.inf, PIECE), splat(-math.inf, PIECE), first
            while piece < pieces_in(dim):
                values = _piece(shared, before, piece, dim, lanes)
                low, high, piece = lesser(values, low), greater(values, high), uint32(piece + step)
            lowest, highest = group_extremes(least(low), most(high), step)
            bias, multiplier, trailer = scaling(lowest, highest, dim, output_bits)
            if live and not first:
                finish_slice(target, dim, trailer, output_bits, alignment)
        piece = first
        while piece < pieces_in(dim):
            if output_bits:
                codes = codes_of(_piece(shared, before, piece, dim, lanes), bias, multiplier, output_bits)
                write_codes(target, piece, dim, codes, output_bits, alignment)
            else:
                write_piece(target, piece, dim, _piece(shared, before, piece, dim, lanes), alignment)
            piece = uint32(piece + step)

    return Definition(body, [lookup_type(form), _BLOCKS])


@helper
def _bag(task: Lookup, blocks: Blocks, local: int) -> Any:
    """Whether the block has a bag of this number, and its entry and sample."""
    bag, bags = int64(cuda.blockIdx.x) * blocks.bags + local, task.num_entries * task.batch
    index, batch = uint32(min(bag, bags - 1)), uint32(task.batch)
    place = uint32(index // batch)
    return local < blocks.bags and bag < bags, entry_at(task, place), int64(uint32(index - place * batch))


@helper
def _piece(shared: Pointer, before: int, piece: int, dim: int, lanes: int) -> Any:
    """Four of a bag's sums, padded with NaN. `before` counts the sums of the block that precede the bag's."""
    place = uint32(before + piece * PIECE)
    place = uint32(place + place // uint32(lanes) * GAP)
    return first_lanes(decode(read(shared, place, PIECE, 16), shared), dim - piece * PIECE)


@backend.kernel(BLOCK_THREADS)
def _translate(indices: torch.dtype, offsets: torch.dtype) -> Definition:
    def body(task: Translation) -> None:
        """A thread owns one index."""
        place = thread_index(BLOCK_THREADS)
        if place < task.num_indices:
            count_bad(task, translate(task, feature_of(task, place), place))

    return Definition(body, [translation_type(indices, offsets)])


@backend.kernel(REPAIR_THREADS)
def _find_highest(offsets: torch.dtype) -> Definition:
    def body(task: Repair, spans: Spans) -> None:
        """A warp owns a span of the offsets."""
        warp, place, stop = _span(task, spans)
        highest = 0
        while place < stop:
            highest, place = max(highest, clamped_offset(task, place)), place + WARP
        highest = running_max(highest)
        if lane_index() == WARP - 1:
            spans.highest[warp] = highest
            if not warp:
                task.warnings[0] = 0

    return Definition(body, [repair_type(offsets), _SPANS])


@backend.kernel(REPAIR_THREADS)
def _repair(offsets: torch.dtype) -> Definition:
    def body(task: Repair, spans: Spans) -> None:
        """A warp carries the highest offset of the earlier spans through its own."""
        warp, place, stop = _span(task, spans)
        highest, earlier, warnings = 0, int64(lane_index()), 0
        while earlier < warp:
            highest, earlier = max(highest, spans.highest[earlier]), earlier + WARP
        highest = from_lane(running_max(highest), WARP - 1)
        while place - lane_index() < stop:
            repaired = int64(running_max(max(highest, clamped_offset(task, place))))
            if place < stop:
                task.repaired[place] = repaired
                warnings += is_counted(task, place, repaired)
            highest, place = from_lane(repaired, WARP - 1), place + WARP
        count_bad(task, warnings)

    return Definition(body, [repair_type(offsets), _SPANS])


@helper
def _span(task: Repair, spans: Spans) -> tuple[int, int, int]:
    """This warp's number, this lane's first offset, and the end of the span."""
    warp = thread_index(REPAIR_THREADS) >> 5
    return warp, warp * spans.span + lane_index(), min((warp + 1) * spans.span, task.bags + 1)
