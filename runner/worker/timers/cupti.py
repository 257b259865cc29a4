"""Device time on an NVIDIA GPU from CUPTI's activity records, or else from events."""

import contextlib
from collections.abc import Iterator, Sequence
from time import perf_counter

from runner.core.case import Timing
from runner.worker.devices.cuda import CudaDevice
from runner.worker.timers import activity
from runner.worker.timers.base import HeldSample, Sample, TimedCall
from runner.worker.timers.cuda_events import STARTS_EARLY, CudaEventTimer

# A kernel may overlap the end of the one before it by this much.
OVERLAP_NS = 5000
_HOLD = "spin_kernel"


class CuptiTimer(CudaEventTimer):
    """A call lasts from the start of its first work on the device to the end of its last, on any stream."""

    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        self._wanted: str | None = None
        self._tracer: activity.Tracer | None = None
        self._has_device_work = False

    @contextlib.contextmanager
    def in_use(self, timing: Timing) -> Iterator[None]:
        self._wanted = timing.clock
        try:
            yield
        finally:
            if tracer := self._tracer:
                self._tracer = None
                tracer.detach(graphs_are_gone=timing.cuda_graph)
                self.slows_launches = tracer.is_pinned

    def start_clock(self) -> list[str]:
        self.clock = "events"
        if self._wanted == "events":
            return []
        try:
            self._tracer = activity.tracer()
            self._tracer.attach()
        except activity.Unavailable as error:
            self._tracer = None
            return [f"timed by CUDA events as a fallback, which adds a few µs: {error}"]
        self.clock = "cupti"
        slowed = (
            "call_us includes about 1 µs a launch for CUPTI, which must stay since it traced a CUDA graph"
        )
        return [slowed] * self._tracer.is_pinned

    def prepare(self, call: TimedCall) -> list[str]:
        if not self._tracer or not self._spin:
            return super().prepare(call)
        notes = self._find_hold(call, call.call_s)[1]
        if not self._has_device_work:
            return ["it does no work on the device, so time_us is host time"]
        return [STARTS_EARLY] if call.starts_early else notes

    def work_time(self, call: TimedCall, timing: Timing, cold: bool) -> Sample:
        return self._held_calls(call, cold, 1) if self._tracer else super().work_time(call, timing, cold)

    def _typical(self, times: Sequence[float]) -> float:
        return times[0] if self._tracer else super()._typical(times)

    def _device_time(self, call: TimedCall, cold: bool) -> HeldSample:
        if not self._tracer:
            return super()._device_time(call, cold)
        if cold:
            self.device.flush_cache()
        is_held = bool(self._spin) and not call.starts_early
        with self._tracer.recording() as records:
            self._hold_for(call)
            begun = perf_counter()
            self._start.record()
            result = call.work()
            host_s, is_hidden = perf_counter() - begun, not is_held or not self._start.query()
            self.device.synchronize()

        if is_held:
            if not (spins := [one for one in records if _HOLD in one.name]):
                raise RuntimeError("CUPTI lost its records; timing.clock=events does without them")
            records.remove(hold := min(spins, key=lambda one: one.launch))
            if any(one.start_ns < hold.end_ns - OVERLAP_NS for one in records):
                call.starts_early, is_hidden = True, False  # its span would include the rest of the hold
        call.kernels, self._has_device_work = sum(one.is_kernel for one in records), bool(records)
        if not records:
            return HeldSample(host_s, result, host_s, is_hidden)
        span_ns = max(one.end_ns for one in records) - min(one.start_ns for one in records)
        return HeldSample(span_ns / 1e9, result, host_s, is_hidden)
