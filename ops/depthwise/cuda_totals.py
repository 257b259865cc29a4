"""Adds up the partial sums of the weight's gradient on CUDA, in a fixed order, and rounds them once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import cuda, int64, uint32

from ops.backend import cuda as backend
from ops.backend.codegen.floats import narrow
from ops.backend.codegen.warp import shared_array
from ops.backend.layout import Definition, Pointer, record
from ops.depthwise.arithmetic import sum_dtype, sum_type
from ops.depthwise.geometry import Geometry
from ops.depthwise.options import TapSums

# A block has so many totals, and for each so many threads, which keep so many reads in flight.
TOTALS, SLICES, READS = 16, 16, 8


class Totals(NamedTuple):
    sums: Pointer  # `[taps + 1, parts, channels]` in NHWC, and `[taps + 1, channels, parts]` in NCHW
    of_taps: Pointer
    of_gradient: Pointer
    taps: int
    channels: int
    parts: int
    channels_last: int
    taps_first: int


def launcher(device: torch.device, g: Geometry, parts: int, wanted: TapSums) -> Callable[..., None]:
    """Returns a function of the three addresses of `Totals`."""
    taps = g.filter_height * g.filter_width
    fields = taps, g.channels, parts, g.channels_last, wanted.taps_first
    return _totals(wanted.dtype).on(device.index, -(-(taps + 1) * g.channels // TOTALS), *fields)


@backend.kernel(TOTALS * SLICES)
def _totals(dtype: torch.dtype) -> Definition:
    real, threads = sum_type(dtype), TOTALS * SLICES

    def body(task: Totals) -> None:
        """Neighbouring threads read neighbouring sums, whichever axis that is."""
        shared, thread = shared_array(real, threads), uint32(cuda.threadIdx.x)
        own, first = thread // SLICES, thread % SLICES
        if task.channels_last:
            own, first = thread % TOTALS, thread // TOTALS
        number = int64(cuda.blockIdx.x) * TOTALS + own
        tap = int64(uint32(uint32(number) // uint32(task.channels)))
        channel = number - tap * task.channels
        start, step = number * task.parts, 1
        if task.channels_last:
            start, step = tap * task.parts * task.channels + channel, task.channels
        total, part = real(0), int64(first)
        while tap <= task.taps and part < task.parts:
            for k in range(READS):
                at = part + k * SLICES
                total += task.sums[start + at * step] if at < task.parts else real(0)
            part += READS * SLICES
        shared[first * TOTALS + own] = total
        cuda.syncthreads()

        if not first and tap <= task.taps:
            for other in range(1, SLICES):
                total += shared[other * TOTALS + own]
            if tap == task.taps:
                task.of_gradient[channel] = narrow(total, task.of_gradient)
            else:
                task.of_taps[number if task.taps_first else channel * task.taps + tap] = narrow(
                    total, task.of_taps
                )

    return Definition(body, [record(Totals, sums=sum_dtype(dtype), of_taps=dtype, of_gradient=dtype)])
