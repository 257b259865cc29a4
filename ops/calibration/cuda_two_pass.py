"""A large problem with segments on CUDA: one pass fills scratch memory, and a second streams the logits."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import cuda, float64, int32, int64, uint32

from ops.backend import cuda as backend
from ops.backend.codegen.hopper import let_the_next_kernel_start, wait_for_the_kernel_ahead
from ops.backend.codegen.memory import advance, local_array
from ops.backend.codegen.staging import staged
from ops.backend.codegen.warp import (
    WARP,
    capped_scan,
    capped_sum,
    from_lane,
    lane_index,
    prefetch,
    thread_index,
)
from ops.backend.layout import Definition, Pointer, helper, record
from ops.backend.runtime.plans import allocator
from ops.backend.runtime.tma_tiles import is_hopper
from ops.calibration.arithmetic import (
    Form,
    Problem,
    Settings,
    cell_of,
    owned_values,
    probability,
    problem_type,
    slot_of,
    uniform_bin,
    weighted_rate,
)
from ops.calibration.cuda_parts import (
    DOUBLES_PER_SECTOR,
    ROWS,
    STEP,
    SUM_UNROLL,
    count_below,
    store_rows,
    sum_before,
    warp_position,
)

# Larger blocks leave the segmented kernels too few registers, and they spill.
STREAM_THREADS = 384
STREAM_WARPS = STREAM_THREADS // WARP
STREAM_BLOCKS_PER_SM = 2
# The first pass has room for the blocks that make the tables too.
PREPARE_BLOCKS_PER_SM = 3
# A guide this fine leaves most cells with one boundary or none.
CELLS_PER_BIN = 2
MOST_CELLS = 1 << 24
# A length of this or more is read again from the caller's tensor.
LONG = 255


class Scratch(NamedTuple):
    rates: Pointer  # the weighted rate of each table entry
    guide: Pointer  # `cells + 1` entries: see `cell_of`
    totals: Pointer  # the segment values that each warp owns
    short_lengths: Pointer  # the lengths as bytes, up to LONG
    num_rates: int  # 0 where logits read the tables themselves
    cells: int
    span: int  # the logits that each warp owns
    table_blocks: int  # those that make the rates and the guide


_SCRATCH = record(
    Scratch, rates=torch.float64, guide=torch.int32, totals=torch.int32, short_lengths=torch.uint8
)


# On Hopper the two passes `overlap`: the second is launched while the first runs.
_let_the_stream_start = staged(lambda thread: let_the_next_kernel_start(thread.builder))
_wait_for_the_first_pass = staged(lambda thread: wait_for_the_kernel_ahead(thread.builder))


def launcher(form: Form, device: torch.device, settings: Settings, count: int) -> Callable[..., None]:
    (num_segments, num_bins, *_), gpu = settings, device.index
    entries, multiprocessors = (num_segments + 1) * num_bins, backend.multiprocessors(gpu)
    span = -(-count // (multiprocessors * STREAM_BLOCKS_PER_SM * STREAM_WARPS * STEP)) * STEP
    blocks = -(-count // (span * STREAM_WARPS))
    num_rates = entries if entries <= count else 0
    cells = min(CELLS_PER_BIN * num_bins, count, MOST_CELLS) if form[0] == "generic" else 0

    guide = 8 * num_rates
    totals = guide + 4 * (cells + 1)
    short_lengths = -(-(totals + 4 * blocks * STREAM_WARPS) // 128) * 128
    size, empty, overlap = (short_lengths + count,), allocator(device), is_hopper(device)
    resident = multiprocessors * PREPARE_BLOCKS_PER_SM
    sizes = num_rates, cells, span, resident - blocks
    prepare = _prepare(form[2], overlap).on(gpu, resident, *sizes)
    stream = _stream_segmented(*form, overlap).on(gpu, blocks, *sizes)

    def launch(*given: int) -> None:
        memory = empty(size, (1,), torch.uint8)
        base = memory.data_ptr()
        fields = *given, count, *settings, base, base + guide, base + totals, base + short_lengths
        prepare(*fields)
        stream(*fields)

    return launch


@backend.kernel(STREAM_THREADS, PREPARE_BLOCKS_PER_SM)
def _prepare(lengths: torch.dtype, overlap: bool) -> Definition:
    def body(task: Problem, scratch: Scratch) -> None:
        """Fills the scratch memory. The first blocks make the tables, whose misses are a chain of their own.

        In the others, a warp reads the lengths of the span that it will own when streaming. It leaves them as
        bytes, so the second pass over them moves an eighth of the data.
        """
        if overlap:
            _let_the_stream_start((cuda.threadIdx.x,))
        thread, of_tables = thread_index(STREAM_THREADS), scratch.table_blocks * STREAM_THREADS
        if thread < of_tables:
            _fill_tables(task, scratch, thread, of_tables)
            return
        warp = (thread - of_tables) >> 5
        start, stop = _span(task, scratch, warp)
        length = local_array(task.lengths, SUM_UNROLL)
        total = 0
        for i in range(start + lane_index(), stop, SUM_UNROLL * WARP):
            for row in range(SUM_UNROLL):
                length[row] = task.lengths[i + row * WARP] if row * WARP < stop - i else 0
            for row in range(SUM_UNROLL):
                total += owned_values(task, length[row])
                if row * WARP < stop - i:
                    scratch.short_lengths[i + row * WARP] = min(max(length[row], 0), LONG)
        cap = task.num_values + 1
        total = capped_sum(min(total, cap), cap)
        if lane_index() == 0:
            scratch.totals[warp] = total

    return Definition(body, [problem_type(torch.float32, lengths, torch.int64), _SCRATCH])


@helper
def _fill_tables(task: Problem, scratch: Scratch, thread: int, threads: int) -> None:
    if scratch.cells and thread * DOUBLES_PER_SECTOR < task.num_bins - 1:
        prefetch(task.boundaries, thread * DOUBLES_PER_SECTOR)
    for entry in range(thread * DOUBLES_PER_SECTOR, scratch.num_rates, threads * DOUBLES_PER_SECTOR):
        prefetch(task.examples, entry)
        prefetch(task.positives, entry)
    for entry in range(thread, scratch.num_rates, threads):
        scratch.rates[entry] = weighted_rate(task, task.examples[entry], task.positives[entry])
    # From the far end of the threads, which have had the fewest rates to do.
    for cell in range(threads - 1 - thread, scratch.cells + 1 if scratch.cells else 0, threads):
        low, high = 0, task.num_bins - 1
        while low < high:
            middle = (low + high) >> 1
            if cell_of(task.boundaries[middle], scratch.cells) < cell:
                low = middle + 1
            else:
                high = middle
        scratch.guide[cell] = low


@backend.kernel(STREAM_THREADS, STREAM_BLOCKS_PER_SM)
def _stream_segmented(
    variant: str, dtype: torch.dtype, lengths: torch.dtype, values: torch.dtype, overlap: bool
) -> Definition:
    searched = variant == "generic"

    def body(task: Problem, scratch: Scratch) -> None:
        """A warp owns one span of logits and walks it ROWS rows at a time, with no barrier on the way.

        Each stage issues the loads of all rows before any is used. A logit reads one precomputed rate in
        place of two table entries and a division.
        """
        cap, first_warp = uint32(task.num_values + 1), int64(cuda.blockIdx.x) * STREAM_WARPS
        start, stop = _span(task, scratch, first_warp + (cuda.threadIdx.x >> 5))
        if start + lane_index() * ROWS < stop:
            prefetch(task.logit, start + lane_index() * ROWS)
        if overlap:
            _wait_for_the_first_pass((cuda.threadIdx.x,))
        own = scratch.totals[first_warp + (cuda.threadIdx.x >> 5)]
        earlier = sum_before(task, scratch.totals, first_warp, STREAM_THREADS)
        position = warp_position(earlier, own, cap, STREAM_THREADS)

        logit, value = local_array(task.logit, ROWS), local_array(task.values, ROWS)
        p, rate = local_array(float64, ROWS), local_array(float64, ROWS)
        length, ids = local_array(uint32, ROWS), local_array(int32, ROWS)
        most, edge = local_array(int32, ROWS), local_array(float64, ROWS)
        i, left = start + lane_index(), int32(stop - start - lane_index())
        while left > -lane_index():
            logits, short_lengths = advance(task.logit, i), advance(scratch.short_lengths, i)
            for row in range(ROWS):
                logit[row], length[row] = 0, 0
                if row * WARP < left:
                    logit[row], length[row] = logits[row * WARP], short_lengths[row * WARP]
            ahead = STEP + lane_index() * (ROWS - 1)
            if ahead < left:
                prefetch(logits, ahead)
                prefetch(short_lengths, ahead)

            for row in range(ROWS):
                owned = uint32(min(length[row], cap))
                if length[row] == LONG:
                    owned = owned_values(task, task.lengths[i + row * WARP])
                end = uint32(min(uint32(position + capped_scan(owned, cap)), cap))
                position = from_lane(end, WARP - 1)
                value[row] = task.values[end - 1] if length[row] == 1 and end < cap else -1
            if position + lane_index() * ROWS < task.num_values and lane_index() < 16:
                prefetch(task.values, position + lane_index() * ROWS)

            for row in range(ROWS):
                p[row] = probability(task, logit[row])
            if searched:
                for row in range(ROWS):
                    cell = cell_of(p[row], scratch.cells)
                    ids[row], most[row] = scratch.guide[cell], scratch.guide[cell + 1]
                for row in range(ROWS):  # most searches end at their first boundary
                    edge[row] = task.boundaries[ids[row]] if ids[row] < most[row] else math.inf
                for row in range(ROWS):
                    if edge[row] < p[row]:
                        ids[row] = count_below(task, p[row], ids[row] + 1, most[row])
            for row in range(ROWS):
                if not searched:
                    ids[row] = uniform_bin(task, p[row])
                ids[row] += slot_of(task, value[row]) * task.num_bins

            if scratch.num_rates:
                for row in range(ROWS):
                    rate[row] = scratch.rates[ids[row]]
            else:
                for row in range(ROWS):
                    rate[row] = weighted_rate(task, task.examples[ids[row]], task.positives[ids[row]])
            store_rows(task, i, left, ids, p, rate)
            i, left = i + STEP, int32(left - STEP)

    return Definition(body, [problem_type(dtype, lengths, values), _SCRATCH], starts_early=overlap)


@helper
def _span(task: Problem, scratch: Scratch, warp: int) -> tuple[int, int]:
    """The start and stop of that warp's logits."""
    return warp * scratch.span, min((warp + 1) * scratch.span, task.logits)
