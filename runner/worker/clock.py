"""What a device must offer so that work on it can be timed. A file of conf/device/ names a subclass."""

import abc
import functools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from runner.config.schema import Device, Timing
from runner.errors import UsageError
from runner.protocol import Hardware
from runner.worker import checking
from runner.worker.calls import Work, find

PROBES = 3
# The device's seconds, the host's, and whether all the work was queued before the device began.
Probe = tuple[float, float, bool]


class OtherBuild(UsageError):
    """There is no such device because torch is built for another maker's."""


@dataclass
class Subject:
    """One impl, ready to be timed, with what the clock has learnt about it."""

    work: Work
    reset: Callable[[], None] | None  # undoes what an in-place call changed
    call_s: float = 0.0  # a rough time of one call
    hold_s: float = 0.0  # how long a device must be held while the host queues one call
    notes: list[str] = field(default_factory=list)


class Clock(abc.ABC):
    """The constructor takes the device's name, and raises `UsageError` if there is no such device."""

    device: torch.device  # of a case's tensors
    queue: Any = None  # `case.queue`
    cache_bytes: int  # of the last-level cache

    @abc.abstractmethod
    def hardware(self) -> str: ...

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for all work on the device, and raises if the device can take no more."""

    @abc.abstractmethod
    def sample(self, subject: Subject, timing: Timing, cold: bool) -> tuple[float, float]:
        """One round's seconds for each call: the work alone, and what a Python caller pays."""

    @abc.abstractmethod
    def peak_bytes(self, work: Work) -> int | None:
        """The most memory that one call takes from torch, its result included."""

    @abc.abstractmethod
    def checking(self) -> AbstractContextManager[None]:
        """Surrounds a call that will be checked, so that memory it leaves unwritten is visibly wrong."""

    def facts(self) -> dict[str, str]:
        """What `doctor` says of the device, by subject."""
        return {}

    def marked(self, name: str) -> AbstractContextManager[None]:
        """A named range for the device's own profilers."""
        return nullcontext()

    def units(self) -> tuple[str, ...]:
        """The devices that a case occupies, named alike in every process. Empty for the whole machine."""
        return ()

    def begin_case(self) -> None:  # noqa: B027
        """Makes this the current device."""

    def end_case(self) -> None:  # noqa: B027
        """Gives back memory."""

    def admit(self, work: Work) -> None:  # noqa: B027
        """Runs before the first check of each new callable, and raises if this clock cannot time it."""

    def fetch(self, result: Any, dtype: torch.dtype) -> Any:
        """A result of a case in `dtype`, with the device's own kind of array turned into tensors."""
        return result

    def spoil(self, result: Any) -> None:
        checking.spoil(result)

    def prepare(self, subject: Subject, timing: Timing) -> None:  # noqa: B027
        """Runs once for each impl, after its warm-up."""

    def as_graph(self, work: Work) -> Work:
        return work

    def is_shared(self) -> bool:
        """Whether another process is known to be using the device."""
        return False

    def warnings(self) -> list[str]:
        """Why times that have just been taken may not be trusted."""
        return []

    def large_copy(self) -> tuple[Work, int]:
        """For the roofline, as are the next two: a copy that no cache holds, and the bytes that it moves."""
        size = min(max(4 * self.cache_bytes, 1 << 27), 1 << 30) if self.device.type == "cpu" else 1 << 29
        source = torch.ones(size // 4, device=self.device)
        return functools.partial(torch.empty_like(source).copy_, source), 2 * size

    def least_work(self) -> Work:
        return functools.partial(torch.zeros(1, device=self.device).add_, 1)

    def matrix_product(self, side: int, dtype: torch.dtype) -> Work | None:
        """None where there is no product that shows the device's rate."""
        matrix = torch.randn(side, side, device=self.device).to(dtype)
        return functools.partial(torch.mm, matrix, matrix)

    def back_to_back(self, subject: Subject, calls: int) -> float:
        """Wall seconds for each of `calls` calls in a row, until the device is done."""
        work = subject.work
        if subject.reset:
            subject.reset()
        self.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        self.synchronize()
        return (time.perf_counter() - start) / calls


class HeldClock(Clock):
    """Holds the device with a spinning kernel while the host queues a call, which hides the launch's cost."""

    least_hold_s: float
    # An impl that is still in its call when a hold this long ends is waiting for the device.
    probe_hold_s: float
    hold_margin: float  # a hold over the host's time

    @abc.abstractmethod
    def _device_time(self, subject: Subject, cold: bool) -> Probe: ...

    def _find_hold(self, subject: Subject, call_s: float) -> list[Probe]:
        subject.hold_s = self.probe_hold_s + 2 * call_s
        probes = [self._device_time(subject, cold=False) for _ in range(PROBES)]
        if any(hidden for _, _, hidden in probes):
            subject.hold_s = self.least_hold_s + self.hold_margin * min(host_s for _, host_s, _ in probes)
        else:
            subject.hold_s = 0.0
            subject.notes.append("it waits for the device, so time_us includes host time")
        return probes

    def _held_time(self, subject: Subject, cold: bool) -> float:
        for _ in range(PROBES):
            seconds, _, hidden = self._device_time(subject, cold)
            if hidden or not subject.hold_s:
                break
            subject.hold_s = min(1.5 * subject.hold_s, self.probe_hold_s + 2 * subject.call_s)
        return seconds


_clocks: dict[tuple[str, str | None], Clock] = {}


def clock_for(device: Device) -> Clock:
    key = device.name, device.clock
    if key not in _clocks:
        _clocks[key] = find(device.clock)(device.name)
    return _clocks[key]


def find_hardware(device: Device) -> Hardware:
    try:
        clock = clock_for(device)
        return Hardware(clock.hardware(), None, units=clock.units())
    except UsageError as error:
        return Hardware(None, str(error), isinstance(error, OtherBuild))


def calls_in(seconds: float, call_s: float) -> int:
    return max(1, round(seconds / max(call_s, 1e-8)))
