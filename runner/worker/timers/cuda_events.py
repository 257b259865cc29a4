"""Device time on a GPU, between CUDA events, without the host's launch cost."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch

from runner.core.case import Timing
from runner.worker import torch_private
from runner.worker.devices.cuda import CudaDevice
from runner.worker.impls.binding import Work
from runner.worker.timers.base import HeldSample, HeldTimer, Sample, TimedCall, calls_in

FEWEST_CALLS, FEWEST_SAMPLES = 3, 2
STRAY_WORK_CALLS = 10
STARTS_EARLY = "some of its work does not wait for the caller's stream, so time_us includes host time"
# A round's mean of readings in whole ticks is to resolve this share of the time, from at most so many.
RESOLUTION, MOST_READINGS = 0.01, 32
TICK_READINGS = 32


class CudaEventTimer(HeldTimer):
    device: CudaDevice
    clock = "events"
    least_hold_s, probe_hold_s, hold_margin = 50e-6, 2e-3, 1.5

    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        self._spin = torch_private.gpu_spin()
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Clocks only fall below the highest, which makes a hold longer, and that is harmless.
        self._cycles_per_s = getattr(device.properties, "clock_rate", 2_000_000) * 1e3

    def prepare(self, call: TimedCall) -> list[str]:
        if not self._spin:
            return ["this torch has no kernel that holds the device, so time_us includes host time"]
        probes, notes = self._find_hold(call, call.call_s)
        rough_s = max(min(probe.seconds for probe in probes), self._tick_s, 1e-9)
        call.readings = min(MOST_READINGS, math.ceil(self._tick_s / (RESOLUTION * rough_s)))
        call.starts_early = self._works_during_the_hold(call, probes)
        return [STARTS_EARLY] if call.starts_early else notes

    def work_time(self, call: TimedCall, timing: Timing, cold: bool) -> Sample:
        count = max(
            FEWEST_SAMPLES, call.readings, calls_in(timing.sample_s, call.call_s + call.hold_s + 100e-6)
        )
        return self._held_calls(call, cold, 1 if timing.iters else count)

    def call_time(self, call: TimedCall, timing: Timing) -> Sample:
        calls = calls_in(timing.sample_s, call.call_s) + self._random.randrange(2)
        if call.call_s < timing.sample_s:  # checking the last turn has left the host's caches cold
            self.back_to_back(call, 1)
        return self.back_to_back(call, max(FEWEST_CALLS, calls))

    def as_graph(self, work: Work) -> Work:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # libraries set up their workspaces at the first call on a stream
        self.device.capture_failed = True
        with torch.cuda.graph(graph, stream=stream):
            result = work()
        self.device.capture_failed = False

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def hold(self, seconds: float) -> None:
        """It lasts a fixed time, so an impl that synchronises still finishes."""
        if self._spin:
            self._spin(int(seconds * self._cycles_per_s))

    def _hold_for(self, call: TimedCall) -> None:
        if call.starts_early:
            self.device.synchronize()
        else:  # a random part lets the call begin anywhere within a tick
            self.hold(max(call.hold_s, self.least_hold_s) + self._random.uniform(0, 4e-6))

    def _device_time(self, call: TimedCall, cold: bool) -> HeldSample:
        if cold:
            self.device.flush_cache()
        self._hold_for(call)
        begun = perf_counter()
        self._start.record()
        result = call.work()
        self._end.record()
        is_hidden, host_s = call.starts_early or not self._start.query(), perf_counter() - begun
        self.device.synchronize()
        return HeldSample(self._start.elapsed_time(self._end) / 1e3, result, host_s, is_hidden)

    def _typical(self, times: Sequence[float]) -> float:
        """A time between two ticks reads now as one and now as the other, so only their mean shows it."""
        middle = statistics.median_low(times)
        return statistics.fmean(
            one for one in times if abs(one - middle) <= 1.5 * self._tick_s + 0.02 * middle
        )

    @functools.cached_property
    def _tick_s(self) -> float:
        """The least step between the readings of spins of many lengths."""
        spins = (functools.partial(self.hold, self._random.uniform(0, 4e-6)) for _ in range(TICK_READINGS))
        readings = sorted({round(self.once(TimedCall(spin), cold=False) * 1e9) for spin in spins})
        steps = [b - a for a, b in itertools.pairwise(readings) if b - a > 2]
        return min(steps, default=0) / 1e9

    def _works_during_the_hold(self, call: TimedCall, probes: list[HeldSample]) -> bool:
        """Whether calls in a row take far longer than the host's and the caller's stream's work explains."""
        explained_s = min(probe.seconds + probe.host_s for probe in probes)
        calls = max(FEWEST_CALLS, min(STRAY_WORK_CALLS, calls_in(self.probe_hold_s, call.call_s)))
        return (
            bool(call.hold_s)
            and all(self.back_to_back(call, calls).seconds > 1.5 * explained_s for _ in range(3))
            and not self.device.is_shared()  # another process's turns would explain it too
        )
