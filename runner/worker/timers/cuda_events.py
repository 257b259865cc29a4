"""Device time on a GPU, between CUDA events, without the host's launch cost."""

import time
from typing import Any

import torch

from runner.core.case import Timing
from runner.worker import torch_private
from runner.worker.devices.cuda import CudaDevice
from runner.worker.impls.binding import Work
from runner.worker.timers.base import HeldTimer, Probe, TimedCall, calls_in

FEWEST_CALLS = 3
FEWEST_SAMPLES = 2
# Less work than this on another stream, or than this share of a call, is lost in the host's jitter.
STRAY_WORK_S = 40e-6
STRAY_WORK_SHARE = 0.05
STRAY_WORK_CALLS = 10


class CudaEventTimer(HeldTimer):
    device: CudaDevice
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
        if self._leaves_work_behind(call) or self._works_during_the_hold(call, probes):
            notes.append("it seems to use another stream, which call_us counts and time_us does not")
        return notes

    def sample(self, call: TimedCall, timing: Timing, cold: bool) -> tuple[float, float]:
        samples = max(FEWEST_SAMPLES, calls_in(timing.sample_s, call.call_s + call.hold_s + 100e-6))
        calls = max(FEWEST_CALLS, calls_in(timing.sample_s, call.call_s))
        return self._median_time(call, cold, 1 if timing.iters else samples), self.back_to_back(call, calls)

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

    def _hold(self, seconds: float) -> None:
        if self._spin:
            self._spin(int(seconds * self._cycles_per_s))

    def _device_time(self, call: TimedCall, cold: bool) -> Probe:
        """The hold lasts a fixed time, so an impl that synchronises still finishes."""
        call.reset()
        if cold:
            self.device.flush_cache()
        self._hold(max(call.hold_s, self.least_hold_s))
        begun = time.perf_counter()
        self._start.record()
        call.work()
        self._end.record()
        hidden, host_s = not self._start.query(), time.perf_counter() - begun
        self.device.synchronize()
        return self._start.elapsed_time(self._end) / 1e3, host_s, hidden

    def _works_during_the_hold(self, call: TimedCall, probes: list[Probe]) -> bool:
        """Whether calls in a row take far longer than the host's and the caller's stream's work explains."""
        explained_s = min(device_s + host_s for device_s, host_s, _ in probes)
        calls = max(FEWEST_CALLS, min(STRAY_WORK_CALLS, calls_in(self.probe_hold_s, call.call_s)))
        return (
            bool(call.hold_s)
            and all(self.back_to_back(call, calls) > 1.5 * explained_s for _ in range(3))
            and not self.device.is_shared()  # another process's turns would explain it too
        )

    def _leaves_work_behind(self, call: TimedCall) -> bool:
        """Whether the device is still busy when the caller's stream has drained, three times out of three.

        After a long call, even an idle device is slow to answer. So the waits are set against others, which
        begin only when such work would be over.
        """
        least_s, waits = max(STRAY_WORK_S, STRAY_WORK_SHARE * call.call_s), []
        for _ in range(3):
            waits.append(self._wait_after_the_stream(call, 0.0))
            if waits[-1] < least_s:
                return False
        pause_s = self.probe_hold_s + 2 * max(waits)
        return any(min(waits) - self._wait_after_the_stream(call, pause_s) > least_s for _ in range(3))

    def _wait_after_the_stream(self, call: TimedCall, pause_s: float) -> float:
        """How long a wait for the whole device takes, `pause_s` after the caller's stream has drained."""
        calls = min(STRAY_WORK_CALLS, calls_in(self.probe_hold_s, call.call_s))
        stream = torch.cuda.current_stream()
        self._hold(calls * call.hold_s)
        for _ in range(calls):
            call.work()
        stream.synchronize()
        resumed = time.perf_counter() + pause_s
        while (begun := time.perf_counter()) < resumed:
            pass
        self.device.synchronize()
        return time.perf_counter() - begun
