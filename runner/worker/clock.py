"""What a device must offer so that work on it can be timed. A file of conf/device/ names a subclass."""

import abc
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from runner.config.schema import Device, Timing
from runner.errors import UsageError
from runner.protocol import Hardware
from runner.worker.calls import Work, find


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

    device: torch.device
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

    def begin_case(self) -> None:  # noqa: B027
        """Makes this the current device."""

    def end_case(self) -> None:  # noqa: B027
        """Gives back memory."""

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


_clocks: dict[tuple[str, str | None], Clock] = {}


def clock_for(device: Device) -> Clock:
    key = device.name, device.clock
    if key not in _clocks:
        _clocks[key] = find(device.clock)(device.name)
    return _clocks[key]


def find_hardware(device: Device) -> Hardware:
    try:
        return Hardware(clock_for(device).hardware(), None)
    except UsageError as error:
        return Hardware(None, str(error), isinstance(error, OtherBuild))


def calls_in(seconds: float, call_s: float) -> int:
    return max(1, round(seconds / max(call_s, 1e-8)))
