"""CUDA kernels: a thread for each logit of a small problem, and resident blocks that stream a large one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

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
    predict,
    probability,
    problem_type,
    slot_of,
    uniform_bin,
    weighted_rate,
)

# Blocks of the single-launch kernel each add up all earlier lengths, which is quadratic.
MOST_DIRECT_SEGMENTED = 1 << 15
# Streaming first copies the rates into every block, which needs many logits to repay it.
MOST_DIRECT_PLAIN = 1 << 21
DIRECT_THREADS = 256
# Loads that a thread has in flight while it adds up lengths.
SUM_UNROLL = 8

# One block fills a multiprocessor, so that the rates are copied as few times as can be.
PLAIN_THREADS = 1024
# Larger blocks leave the segmented kernels too few registers, and they spill.
STREAM_THREADS = 384
STREAM_WARPS = STREAM_THREADS // WARP
STREAM_BLOCKS_PER_SM = 2
# The first pass has room for the blocks that make the tables too.
PREPARE_BLOCKS_PER_SM = 3
# Rows of 32 logits that a warp has in flight.
ROWS = 4
STEP = ROWS * WARP
# The rates that fit the 48 KB of shared memory that every block may have.
SHARED_RATES = 6144
# A guide this fine leaves most cells with one boundary or none.
CELLS_PER_BIN = 2
MOST_CELLS = 1 << 24
# A length of this or more is read again from the caller's tensor.
LONG = 255
DOUBLES_PER_SECTOR = 4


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
    """Returns a function of the fields of `Problem` up to `num_values`."""
    gpu, num_bins = device.index, settings[1]
    if form[0] != "plain" and count > MOST_DIRECT_SEGMENTED:
        return _segmented_launcher(form, device, settings, count)
    if form[0] == "plain" and count > MOST_DIRECT_PLAIN and num_bins <= SHARED_RATES:
        return _stream_plain(form[1]).on(gpu, backend.multiprocessors(gpu), count, *settings)
    return _direct(*form).on(gpu, -(-count // DIRECT_THREADS), count, *settings)


def _segmented_launcher(
    form: Form, device: torch.device, settings: Settings, count: int
) -> Callable[..., None]:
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


@backend.kernel(DIRECT_THREADS)
def _direct(variant: str, dtype: torch.dtype, lengths: torch.dtype, values: torch.dtype) -> Definition:
    segmented, searched = variant != "plain", variant == "generic"

    def body(task: Problem) -> None:
        """A thread owns one logit. A small problem's time is its chain of cache misses, so keep that short.

        Each block adds up the lengths before it rather than wait for a prefix sum, and what will be read
        at an address not yet known is prefetched while the logits arrive.
        """
        first = int64(cuda.blockIdx.x) * DIRECT_THREADS
        i = first + cuda.threadIdx.x
        live = i < task.logits
        logit = task.logit[min(i, task.logits - 1)]
        sector = i * DOUBLES_PER_SECTOR
        if sector < task.num_bins - 1:
            if searched:
                prefetch(task.boundaries, sector)
            elif not segmented:
                prefetch(task.examples, sector)
                prefetch(task.positives, sector)

        value = int64(-1)
        if segmented:
            if sector < task.num_values:
                prefetch(task.values, sector)
            cap = uint32(task.num_values + 1)
            length = task.lengths[i] if live else 0
            earlier = _sum_before(task, task.lengths, first, DIRECT_THREADS)
            owned = capped_scan(owned_values(task, length), cap)
            end = _warp_position(earlier, from_lane(owned, WARP - 1), cap, DIRECT_THREADS) + owned
            if length == 1 and end < cap:
                value = int64(task.values[end - 1])

        if live:
            p = probability(task, logit)
            bin_id = _count_below(task, p, 0, task.num_bins - 1) if searched else uniform_bin(task, p)
            if segmented:
                bin_id = int32(bin_id + slot_of(task, value) * task.num_bins)
            examples, positives = task.examples[bin_id], task.positives[bin_id]
            task.bin_ids[i] = bin_id
            task.prediction[i] = predict(task, p, weighted_rate(task, examples, positives))

    return Definition(body, [problem_type(dtype, lengths, values)])


@backend.kernel(PLAIN_THREADS)
def _stream_plain(dtype: torch.dtype) -> Definition:
    def body(task: Problem) -> None:
        """A warp takes ROWS rows at a time, and the grid moves through the logits as one front.

        A logit reads its rate from shared memory, in place of two table entries and a division.
        """
        rates = cuda.shared.array(SHARED_RATES, float64)
        _stage_rates(task, rates)

        logit, ids = local_array(task.logit, ROWS), local_array(int32, ROWS)
        p, rate = local_array(float64, ROWS), local_array(float64, ROWS)
        front = int64(cuda.gridDim.x) * (PLAIN_THREADS * ROWS)
        first = (int64(cuda.blockIdx.x) * (PLAIN_THREADS // WARP) + (cuda.threadIdx.x >> 5)) * STEP
        i = first + lane_index()
        while i < task.logits:
            logits, left = advance(task.logit, i), int32(min(task.logits - i, 2 * front))
            for row in range(ROWS):
                logit[row] = 0
                if row * WARP < left:
                    logit[row] = logits[row * WARP]
            ahead = front + lane_index() * (ROWS - 1)  # the lanes spread over the next step
            if ahead < left:
                prefetch(logits, ahead)

            for row in range(ROWS):
                p[row] = probability(task, logit[row])
            for row in range(ROWS):
                ids[row] = uniform_bin(task, p[row])
            for row in range(ROWS):
                rate[row] = rates[uint32(ids[row])]
            _store_rows(task, i, left, ids, p, rate)
            i += front

    return Definition(body, [problem_type(dtype, torch.int64, torch.int64)])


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
        earlier = _sum_before(task, scratch.totals, first_warp, STREAM_THREADS)
        position = _warp_position(earlier, own, cap, STREAM_THREADS)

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
                        ids[row] = _count_below(task, p[row], ids[row] + 1, most[row])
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
            _store_rows(task, i, left, ids, p, rate)
            i, left = i + STEP, int32(left - STEP)

    return Definition(body, [problem_type(dtype, lengths, values), _SCRATCH], starts_early=overlap)


@helper
def _store_rows(task: Problem, i: int, left: int, ids: Pointer, p: Pointer, rate: Pointer) -> None:
    """Writes the results of logit `i` and of those below it in later rows, as far as `left` reaches."""
    bin_ids, prediction = advance(task.bin_ids, i), advance(task.prediction, i)
    for row in range(ROWS):
        if row * WARP < left:
            bin_ids[row * WARP] = ids[row]
    for row in range(ROWS):
        if row * WARP < left:
            prediction[row * WARP] = predict(task, p[row], rate[row])


@helper
def _span(task: Problem, scratch: Scratch, warp: int) -> tuple[int, int]:
    """The start and stop of that warp's logits."""
    return warp * scratch.span, min((warp + 1) * scratch.span, task.logits)


@helper
def _stage_rates(task: Problem, rates: Any) -> None:
    """Works out every bin's rate. The whole block must call it."""
    examples, positives = local_array(float64, ROWS), local_array(float64, ROWS)
    first = uint32(cuda.threadIdx.x)
    while first < task.num_bins:
        for row in range(ROWS):
            entry = min(first + row * PLAIN_THREADS, task.num_bins - 1)
            examples[row], positives[row] = task.examples[entry], task.positives[entry]
        for row in range(ROWS):
            if first + row * PLAIN_THREADS < task.num_bins:
                rates[uint32(first + row * PLAIN_THREADS)] = weighted_rate(
                    task, examples[row], positives[row]
                )
        first = uint32(first + ROWS * PLAIN_THREADS)
    cuda.syncthreads()


@helper
def _sum_before(task: Problem, lengths: Pointer, stop: int, threads: int) -> Any:
    """This thread's share of the block's sum of `lengths[:stop]`."""
    loaded = local_array(lengths, SUM_UNROLL)
    total, i = 0, int64(cuda.threadIdx.x)
    while i < stop:
        for j in range(SUM_UNROLL):
            loaded[j] = lengths[i + j * threads] if i + j * threads < stop else 0
        for j in range(SUM_UNROLL):
            total += owned_values(task, loaded[j])
        i += SUM_UNROLL * threads
    return uint32(min(total, task.num_values + 1))


@helper
def _warp_position(earlier: int, own: int, cap: int, threads: int) -> Any:
    """The position of this warp's first segment value. The whole block must call it.

    `earlier` is this thread's share of the values before the block, and `own` what its warp owns.
    """
    sums = cuda.shared.array((2, WARP), uint32)
    warp, lane = cuda.threadIdx.x >> 5, lane_index()
    earlier = capped_sum(earlier, cap)
    if lane == 0:
        sums[0, warp], sums[1, warp] = earlier, own
    cuda.syncthreads()
    share = (int64(sums[0, lane]) if lane < threads // WARP else 0) + (sums[1, lane] if lane < warp else 0)
    return capped_sum(min(share, cap), cap)


@helper
def _count_below(task: Problem, p: float, low: int, high: int) -> Any:
    """The number of boundaries below `p`, known to be from `low` to `high`."""
    below, above = uint32(low), uint32(high)
    while below < above:
        middle = uint32(uint32(below + above) >> 1)
        if task.boundaries[middle] < p:
            below = uint32(middle + 1)
        else:
            above = middle
    return int32(below)
