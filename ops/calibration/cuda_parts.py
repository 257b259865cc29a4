"""The device code that calibration's CUDA kernels share."""

from typing import Any

from numba import cuda, int32, int64, uint32

from ops.backend.codegen.memory import advance, local_array
from ops.backend.codegen.warp import WARP, capped_sum, lane_index
from ops.backend.layout import Pointer, helper
from ops.calibration.arithmetic import Problem, owned_values, predict

# Loads that a thread has in flight while it adds up lengths.
SUM_UNROLL = 8
# Rows of 32 logits that a warp has in flight.
ROWS = 4
STEP = ROWS * WARP
DOUBLES_PER_SECTOR = 4


@helper
def store_rows(task: Problem, i: int, left: int, ids: Pointer, p: Pointer, rate: Pointer) -> None:
    """Writes the results of logit `i` and of those below it in later rows, as far as `left` reaches."""
    bin_ids, prediction = advance(task.bin_ids, i), advance(task.prediction, i)
    for row in range(ROWS):
        if row * WARP < left:
            bin_ids[row * WARP] = ids[row]
    for row in range(ROWS):
        if row * WARP < left:
            prediction[row * WARP] = predict(task, p[row], rate[row])


@helper
def sum_before(task: Problem, lengths: Pointer, stop: int, threads: int) -> Any:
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
def warp_position(earlier: int, own: int, cap: int, threads: int) -> Any:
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
def count_below(task: Problem, p: float, low: int, high: int) -> Any:
    """The number of boundaries below `p`, known to be from `low` to `high`."""
    below, above = uint32(low), uint32(high)
    while below < above:
        middle = uint32(uint32(below + above) >> 1)
        if task.boundaries[middle] < p:
            below = uint32(middle + 1)
        else:
            above = middle
    return int32(below)
