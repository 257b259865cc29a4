"""What a timer must offer. A file of conf/device/ names a subclass as its `timer`."""

import abc
import contextlib
import random
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from runner.core.case import Timing
from runner.worker.devices.base import Device
from runner.worker.impls.binding import Work

PROBES = 3
UNCHECKED = object()  # stands for the result of a call whose inputs were not the declared ones


# Gives a sample's seconds. Asking for many together may cost a clock less.
Reading = Callable[[], float]


class ReadingLost(RuntimeError):
    pass


class Sample(NamedTuple):
    seconds: float  # for each call
    result: Any  # of the last call
    is_exposed: bool = False  # whether every earlier result had been overwritten before that call


class HeldSample(NamedTuple):
    seconds: float
    result: Any
    host_s: float
    is_hidden: bool  # whether all the work was queued before the device began


@dataclass
class TimedCall:
    """One impl, ready to be timed, with what the timer has learnt about it."""

    work: Work
    undo: Callable[[], None] | None = None  # restores what a call changed: an argument, or the generators
    source: Work | None = None  # `work` as it was bound, before any graph was made of it
    discard: Callable[[Any], None] = lambda result: (
        None
    )  # overwrites a result, so that no later call finds it
    takes_arguments: bool = True  # False if a `setup` returned a callable that takes none
    call_s: float = 0.0  # a rough time of one call
    hold_s: float = 0.0  # how long a device must be held while the host queues one call
    readings: int = 1  # how many a round needs of a clock that ticks coarsely
    starts_early: bool = False  # some of its work does not wait for a hold
    kernels: int | None = None  # how many it launches
    records: int = 0  # those, and its copies and fills
    spins: bool = False  # whether it launches the kernel that holds the device

    def reset(self) -> None:
        if self.undo:
            self.undo()


class Timer(abc.ABC):
    clock: str  # rows record it, and times are compared only within one
    slows_launches = False  # for the rest of the process's life

    def __init__(self, device: Device) -> None:
        self.device = device
        self._random = random.Random()

    @abc.abstractmethod
    def once(self, call: TimedCall, cold: bool) -> float:
        """The seconds of exactly one call, on the arguments as they are."""

    @abc.abstractmethod
    def work_time(self, call: TimedCall, timing: Timing, cold: bool) -> Sample:
        """One round's time of the work alone."""

    def work_reading(self, call: TimedCall, timing: Timing, cold: bool) -> tuple[Reading, Sample]:
        """`work_time`, whose seconds come from the reading. That may raise `ReadingLost`."""
        return read_at_once(self.work_time(call, timing, cold))

    def call_time(self, call: TimedCall, timing: Timing) -> Sample:
        """One round's time that a Python caller pays."""
        return self.back_to_back(call, self._batch(call, timing))

    def times_calls_apart(self, cold: bool) -> bool:
        """False where `work_time` is `call_time`."""
        return True

    def in_use(self, timing: Timing) -> AbstractContextManager[None]:
        """Surrounds a case."""
        return contextlib.nullcontext()

    def start_clock(self) -> list[str]:
        """Runs after the last `call_time`, and before `prepare`. Returns notes for all the rows."""
        return []

    def prepare(self, call: TimedCall) -> list[str]:
        """Runs once for each impl, after its warm-up. Returns notes for its row."""
        return []

    def admit(self, work: Work) -> None:  # noqa: B027
        """Runs before the first check of each new callable, and raises if this timer cannot time it."""

    def as_graph(self, work: Work) -> Work:
        return work

    def hold(self, seconds: float) -> None:  # noqa: B027
        """Keeps what torch queues next on the caller's stream from starting for so long."""

    def back_to_back(self, call: TimedCall, calls: int) -> Sample:
        """The wall time of `calls` calls in a row, until the device is done."""
        work, synchronize = call.work, self.device.synchronize
        call.reset()
        synchronize()
        start = perf_counter()
        for _ in range(calls - 1):
            work()
        result = work()
        synchronize()
        return Sample((perf_counter() - start) / calls, UNCHECKED if call.undo and calls > 1 else result)

    def _batch(self, call: TimedCall, timing: Timing) -> int:
        """Its length varies, so that an impl cannot know which of its calls will be checked."""
        calls = calls_in(timing.sample_s, call.call_s)
        return 1 if timing.iters else calls + self._random.randrange(2) * (calls > 1)


class HeldTimer(Timer):
    """Holds the device with a spinning kernel while the host queues a call, which hides the launch's cost."""

    least_hold_s: float
    # An impl that is still in its call when a hold this long ends is waiting for the device.
    probe_hold_s: float
    hold_margin: float  # a hold over the host's time

    @abc.abstractmethod
    def _device_time(self, call: TimedCall, cold: bool) -> HeldSample: ...

    def once(self, call: TimedCall, cold: bool) -> float:
        return self._device_time(call, cold).seconds

    def _find_hold(self, call: TimedCall, call_s: float) -> tuple[list[HeldSample], list[str]]:
        call.hold_s, probes = self.probe_hold_s + 2 * call_s, []
        for _ in range(PROBES):
            call.reset()
            probes.append(self._device_time(call, cold=False)._replace(result=None))
            if probes[-1].is_hidden:
                call.hold_s = min(call.hold_s, self.least_hold_s + 2 * self.hold_margin * probes[-1].host_s)
        if not any(probe.is_hidden for probe in probes):
            call.hold_s = 0.0
            return probes, ["it waits for the device, so time_us includes host time"]
        call.hold_s = self.least_hold_s + self.hold_margin * min(probe.host_s for probe in probes)
        return probes, []

    def _held_calls(self, call: TimedCall, cold: bool, count: int) -> Sample:
        times = [self._held_call(call, cold, self._device_time).seconds for _ in range(count - 1)]
        last = self._held_call(call, cold, self._device_time)
        return Sample(self._typical([*times, last.seconds]), last.result, is_exposed=count == 1)

    def _typical(self, times: Sequence[float]) -> float:
        return statistics.median(times)

    def _held_call(
        self, call: TimedCall, cold: bool, launch: Callable[[TimedCall, bool], HeldSample]
    ) -> HeldSample:
        for _ in range(PROBES - 1):
            call.reset()
            if (sample := launch(call, cold)).is_hidden or not call.hold_s:
                return sample
            call.discard(sample.result)
            del sample
            call.hold_s = min(1.5 * call.hold_s, self.probe_hold_s + 2 * call.call_s)
        call.reset()
        return launch(call, cold)


def read_at_once(sample: Sample) -> tuple[Reading, Sample]:
    seconds = sample.seconds  # the reading must not keep the result alive
    return lambda: seconds, sample


def calls_in(seconds: float, call_s: float) -> int:
    return max(1, round(seconds / max(call_s, 1e-8)))
