"""What passes between the parent and its worker."""

import enum
import mmap
import struct
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.schema import Device


@dataclass(frozen=True)
class FindDevice:
    """Answered with a `Hardware`."""

    device: Device


@dataclass(frozen=True)
class Hardware:
    name: str | None
    absent: str | None  # why there is no such device
    other_build: bool = False  # because torch is built for another maker's
    units: tuple[str, ...] = ()  # see `Clock.units`


@dataclass(frozen=True)
class Examine:
    """Answered with the `Findings` of a device that is present."""

    device: Device
    threads: int


@dataclass(frozen=True)
class Findings:
    facts: dict[str, str] = field(default_factory=dict)
    ceilings: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TryPackage:
    """Answered with whether a package is installed, and why it cannot be imported or else None."""

    name: str


@dataclass(frozen=True)
class TryImport:
    """Answered with what is wrong with a dotted path, or None."""

    path: str


@dataclass(frozen=True)
class TryFile:
    """Answered with what is wrong with an input file, or None."""

    entry: dict[str, Any]


@dataclass(frozen=True)
class CodeFiles:
    """Where kernels' code is written, and the edited files that replace it. False if there is neither."""

    dump: Path | None = None
    manual: tuple[Path, ...] = ()
    traces: Path | None = None  # for the cases that are profiled

    def __bool__(self) -> bool:
        return bool(self.dump or self.manual)

    @property
    def keys(self) -> str:
        return " and ".join(["dump_code"] * bool(self.dump) + ["manual_code"] * bool(self.manual))


@dataclass(frozen=True)
class TryCode:
    """Answered with what is wrong with one of `sources`, the originals of `files.manual`, or None."""

    device: Device
    files: CodeFiles
    sources: tuple[Path, ...]


@dataclass(frozen=True)
class Replaced:
    """An impl is about to launch edited code. It is sent at once, since that code may never return."""

    index: int
    file: str


@dataclass(frozen=True)
class Failure:
    """An impl that gets no time. It is sent at once, so that it outlives a later crash."""

    index: int  # within the case's impls
    status: str
    reason: str


@dataclass(frozen=True)
class Timed:
    index: int
    work_s: list[float]  # one for each round
    call_s: list[float]
    stopped: str
    max_error: float | None
    peak_bytes: int | None
    bytes: float | None
    flops: float | None
    metrics: dict[str, Any]
    notes: list[str]
    profile: dict[str, Any] | None = None


@dataclass(frozen=True)
class Finished:
    """The last answer to a `CaseSpec`."""

    timed: list[Timed] = field(default_factory=list)
    ceilings: dict[str, float] = field(default_factory=dict)
    broken: bool = False  # the worker can measure no more, and impls with no answer need another
    kernels: frozenset[str] = frozenset()  # those loaded so far, by the names of their files of code


class Step(enum.IntEnum):
    HARNESS = 0
    INPUTS = 1
    REFERENCE = 2
    IMPL = 3


class Beacon:
    """What the worker is doing and when it must be done, in shared memory.

    The parent reads it to find a hang, and to blame a crash. Writing it costs no system call and wakes no
    process, so it does not disturb the timing.
    """

    _LAYOUT = struct.Struct("=ddii")
    SIZE = _LAYOUT.size

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, self.SIZE)

    def begin(self, step: Step, index: int, allowed_s: float) -> None:
        self._memory[:] = self._LAYOUT.pack(time.monotonic() + allowed_s, allowed_s, step, index)

    def extend(self, seconds: float) -> None:
        struct.pack_into("=d", self._memory, 0, self._LAYOUT.unpack(self._memory)[0] + seconds)

    def overdue(self) -> bool:
        return bool(time.monotonic() > self._LAYOUT.unpack(self._memory)[0])

    def current(self) -> tuple[Step, int, float]:
        """The step, the impl that it is for, and the seconds that it was allowed."""
        _, allowed_s, step, index = self._LAYOUT.unpack(self._memory)
        return Step(step), index, allowed_s
