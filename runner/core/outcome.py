"""What measuring a case finds. An `index` is a position among the case's impls."""

import enum
from dataclasses import dataclass, field
from typing import Any

SOURCES = "sources"  # the column of a run's marks that each hold a file and its digest, as JSON


class StepKind(enum.IntEnum):
    """Whose code is running, and so who is to blame if it fails."""

    HARNESS = 0
    INPUTS = 1
    REFERENCE = 2
    PROBE = 3  # a reference on a probe, which need not be in its domain
    IMPL = 4
    JUDGE = 5  # an impl's result is being compared and counted


@dataclass(frozen=True)
class Failure:
    """An impl that gets no time. It is sent at once, so that it outlives a later crash."""

    index: int
    status: str
    reason: str
    traceback: str = ""


@dataclass(frozen=True)
class Mark:
    """An observer's entry for a column of an impl's row, or with no `index` for the run. Sent at once too."""

    index: int | None
    column: str
    value: str


@dataclass
class Timed:
    """An impl that is right so far. Phases and observers fill it in."""

    index: int
    work_s: list[float] = field(default_factory=list)  # one for each round
    call_s: list[float] = field(default_factory=list)
    stopped: str = ""
    work: str = ""  # a digest of what it was asked to do
    code: str = ""  # one of the file that defines it
    max_error: float | None = None
    peak_bytes: int | None = None
    kernels: int | None = None
    bytes: float | None = None
    flops: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    profile: dict[str, Any] = field(default_factory=dict)


@dataclass
class Finished:
    timed: list[Timed] = field(default_factory=list)
    ceilings: dict[str, float] = field(default_factory=dict)
    clock: str = ""
    spent: bool = False  # the worker can measure no more, and impls with no answer need another


@dataclass
class Tried:
    """A worker's answer within a search. If the config failed, a `Failure` was sent before."""

    seconds: float = 0.0  # its time, as a row would have it
    samples: int = 0  # 0 if it was dropped, and `seconds` is only its checked call's
    call_s: float = 0.0  # the wall time of one call
    spent: bool = False
    is_hopeless: bool = False  # the inputs or the reference failed


@dataclass(frozen=True)
class Hardware:
    """What a device turned out to be."""

    name: str | None
    absent: str | None = None  # why there is no such device
    other_build: bool = False  # because torch is built for another maker's
    units: tuple[str, ...] = ()  # see `Device.units`
