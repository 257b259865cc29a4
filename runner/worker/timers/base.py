"""What a timer must offer. A file of conf/device/ names a subclass as its `timer`."""

import abc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from runner.core.case import Timing
from runner.worker.devices.base import Device
from runner.worker.impls.binding import Work

PROBES = 3
# The device's seconds, the host's, and whether all the work was queued before the device began.
Probe = tuple[float, float, bool]


@dataclass
class TimedCall:
    """One impl, ready to be timed, with what the timer has learnt about it."""

    work: Work
    undo: Callable[[], None] | None = None  # restores what an in-place call changed
    source: Work | None = None  # `work` as it was bound, before any graph was made of it
    call_s: float = 0.0  # a rough time of one call
    hold_s: float = 0.0  # how long a device must be held while the host queues one call

    def reset(self) -> None:
        if self.undo:
            self.undo()


class Timer(abc.ABC):
    def __init__(self, device: Device) -> None:
        self.device = device

    @abc.abstractmethod
    def sample(self, call: TimedCall, timing: Timing, cold: bool) -> tuple[float, float]:
        """One round's seconds for each call: the work alone, and what a Python caller pays."""

    def admit(self, work: Work) -> None:  # noqa: B027
        """Runs before the first check of each new callable, and raises if this timer cannot time it."""

    def as_graph(self, work: Work) -> Work:
        return work

    def prepare(self, call: TimedCall) -> list[str]:
        """Runs once for each impl, after its warm-up. Returns notes for its row."""
        return []

    def back_to_back(self, call: TimedCall, calls: int) -> float:
        """Wall seconds for each of `calls` calls in a row, until the device is done."""
        work, synchronize = call.work, self.device.synchronize
        call.reset()
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize()
        return (time.perf_counter() - start) / calls


class HeldTimer(Timer):
    """Holds the device with a spinning kernel while the host queues a call, which hides the launch's cost."""

    least_hold_s: float
    # An impl that is still in its call when a hold this long ends is waiting for the device.
    probe_hold_s: float
    hold_margin: float  # a hold over the host's time

    @abc.abstractmethod
    def _device_time(self, call: TimedCall, cold: bool) -> Probe: ...

    def _find_hold(self, call: TimedCall, call_s: float) -> tuple[list[Probe], list[str]]:
        call.hold_s = self.probe_hold_s + 2 * call_s
        probes = [self._device_time(call, cold=False) for _ in range(PROBES)]
        if not any(hidden for _, _, hidden in probes):
            call.hold_s = 0.0
            return probes, ["it waits for the device, so time_us includes host time"]
        call.hold_s = self.least_hold_s + self.hold_margin * min(host_s for _, host_s, _ in probes)
        return probes, []

    def _median_time(self, call: TimedCall, cold: bool, samples: int) -> float:
        return statistics.median(self._held_time(call, cold) for _ in range(samples))

    def _held_time(self, call: TimedCall, cold: bool) -> float:
        for _ in range(PROBES):
            seconds, _, hidden = self._device_time(call, cold)
            if hidden or not call.hold_s:
                break
            call.hold_s = min(1.5 * call.hold_s, self.probe_hold_s + 2 * call.call_s)
        return seconds


def calls_in(seconds: float, call_s: float) -> int:
    return max(1, round(seconds / max(call_s, 1e-8)))
