"""CUDA kernels: a thread for each logit of a small problem, and blocks that stream a large plain one."""

from collections.abc import Callable
from typing import Any

import torch
from numba import cuda, float64, int32, int64, uint32

from ops.backend import cuda as backend
from ops.backend.codegen.memory import advance, local_array
from ops.backend.codegen.warp import WARP, capped_scan, from_lane, lane_index, prefetch
from ops.backend.layout import Definition, helper
from ops.calibration import cuda_two_pass
from ops.calibration.arithmetic import (
    Form,
    Problem,
    Settings,
    owned_values,
    predict,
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
    count_below,
    store_rows,
    sum_before,
    warp_position,
)

# Blocks of the single-launch kernel each add up all earlier lengths, which is quadratic.
MOST_DIRECT_SEGMENTED = 1 << 15
# Streaming first copies the rates into every block, which needs many logits to repay it.
MOST_DIRECT_PLAIN = 1 << 21
DIRECT_THREADS = 256

# One block fills a multiprocessor, so that the rates are copied as few times as can be.
PLAIN_THREADS = 1024
# The rates that fit the 48 KB of shared memory that every block may have.
SHARED_RATES = 6144


def launcher(form: Form, device: torch.device, settings: Settings, count: int) -> Callable[..., None]:
    """Returns a function of the fields of `Problem` up to `num_values`."""
    gpu, num_bins = device.index, settings[1]
    if form[0] != "plain" and count > MOST_DIRECT_SEGMENTED:
        return cuda_two_pass.launcher(form, device, settings, count)
    if form[0] == "plain" and count > MOST_DIRECT_PLAIN and num_bins <= SHARED_RATES:
        return _stream_plain(form[1]).on(gpu, backend.multiprocessors(gpu), count, *settings)
    return _direct(*form).on(gpu, -(-count // DIRECT_THREADS), count, *settings)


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
            earlier = sum_before(task, task.lengths, first, DIRECT_THREADS)
            owned = capped_scan(owned_values(task, length), cap)
            end = warp_position(earlier, from_lane(owned, WARP - 1), cap, DIRECT_THREADS) + owned
            if length == 1 and end < cap:
                value = int64(task.values[end - 1])

        if live:
            p = probability(task, logit)
            bin_id = count_below(task, p, 0, task.num_bins - 1) if searched else uniform_bin(task, p)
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
            store_rows(task, i, left, ids, p, rate)
            i += front

    return Definition(body, [problem_type(dtype, torch.int64, torch.int64)])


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
