"""Device time on an NVIDIA GPU from CUPTI's activity records, or else from events."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

from runner.core.case import Timing
from runner.worker.devices.cuda import CudaDevice
from runner.worker.timers import activity
from runner.worker.timers.base import HeldSample, Reading, ReadingLost, Sample, TimedCall
from runner.worker.timers.cuda_events import STARTS_EARLY, CudaEventTimer

# A kernel may overlap the end of the one before it by this much.
OVERLAP_NS = 5000
_HOLD = "spin_kernel"


@dataclass
class _Recording:
    """One call, whose records may be yet to be read."""

    call: TimedCall
    is_held: bool
    host_s: float = 0.0
    seconds: float | None = None
    started_early: bool = False

    def read(self, records: list[activity.Record]) -> None:
        call, spins = self.call, [one for one in records if _HOLD in one.name]
        if self.is_held:
            if not spins:
                return
            records.remove(hold := spins[0])
            # Its span would include the rest of the hold.
            self.started_early = any(one.start_ns < hold.end_ns - OVERLAP_NS for one in records)
            call.starts_early |= self.started_early
        call.kernels, call.records = sum(one.is_kernel for one in records), len(records)
        call.spins |= len(spins) > self.is_held
        ends, starts = [one.end_ns for one in records], [one.start_ns for one in records]
        self.seconds = (max(ends) - min(starts)) / 1e9 if records else self.host_s


class CuptiTimer(CudaEventTimer):
    """A call lasts from the start of its first work on the device to the end of its last, on any stream."""

    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        self._wanted: str | None = None
        self._tracer: activity.Tracer | None = None  # while it is attached
        self._unread: list[_Recording] = []

    @contextlib.contextmanager
    def in_use(self, timing: Timing) -> Iterator[None]:
        self._wanted = timing.clock
        try:
            yield
        finally:
            if tracer := self._tracer:
                with contextlib.suppress(RuntimeError):  # the device may be lost
                    self._read()  # which may show a graph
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
        if not call.records:
            return ["it does no work on the device, so time_us is host time"]
        return [STARTS_EARLY] if call.starts_early else notes

    def work_time(self, call: TimedCall, timing: Timing, cold: bool) -> Sample:
        return self._held_calls(call, cold, 1) if self._tracer else super().work_time(call, timing, cold)

    def work_reading(self, call: TimedCall, timing: Timing, cold: bool) -> tuple[Reading, Sample]:
        """A flush takes longer than a small call's whole turn. So records wait, with holds between them.

        That needs a hold, and no other spinning kernel. Work that starts during a hold reads too long, once.
        """
        if not (self._tracer and self._spin) or call.starts_early or call.spins:
            return super().work_reading(call, timing, cold)

        def launch(call: TimedCall, cold: bool) -> HeldSample:
            if sum(1 + one.call.records for one in self._unread) + call.records > activity.MOST_WAITING:
                self._read()
            return self._recorded(call, cold)

        sample = self._held_call(call, cold, launch)
        return functools.partial(self._seconds, self._unread[-1]), Sample(0.0, sample.result, is_exposed=True)

    def _typical(self, times: Sequence[float]) -> float:
        return times[0] if self._tracer else super()._typical(times)

    def _device_time(self, call: TimedCall, cold: bool) -> HeldSample:
        if not self._tracer:
            return super()._device_time(call, cold)
        self._read()
        sample, recording = self._recorded(call, cold), self._unread[-1]
        seconds = self._seconds(recording)
        return sample._replace(seconds=seconds, is_hidden=sample.is_hidden and not recording.started_early)

    def _recorded(self, call: TimedCall, cold: bool) -> HeldSample:
        """Its seconds are yet to be read."""
        assert self._tracer
        if cold:
            self.device.flush_cache()
        self._unread.append(recording := _Recording(call, bool(self._spin) and not call.starts_early))
        with self._tracer.recording():
            self._hold_for(call)
            begun = perf_counter()
            self._start.record()
            result = call.work()
            recording.host_s = perf_counter() - begun
            is_hidden = not recording.is_held or not self._start.query()
            self.device.synchronize()
        return HeldSample(0.0, result, recording.host_s, is_hidden)

    def _seconds(self, recording: _Recording) -> float:
        if recording.seconds is None:
            self._read()
        if recording.seconds is None:
            raise ReadingLost("CUPTI lost its records; timing.clock=events does without them")
        return recording.seconds

    def _read(self) -> None:
        """Recordings that cannot be told apart get no seconds."""
        if not (self._tracer and self._unread):
            return
        recordings, self._unread = self._unread, []
        records = self._tracer.flush()
        holds = [place for place, one in enumerate(records) if _HOLD in one.name]
        firsts = [0] if len(recordings) == 1 else holds * all(one.is_held for one in recordings)
        if len(firsts) == len(recordings) and not firsts[0]:
            for recording, ends in zip(recordings, itertools.pairwise([*firsts, len(records)]), strict=True):
                recording.read(records[slice(*ends)])
