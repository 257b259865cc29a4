"""What a worker is doing and when it must be done, in memory that it shares with its parent."""

import mmap
import struct
import time

from runner.core.outcome import StepKind


class SharedDeadline:
    """The parent reads it to find a hang, and to blame a crash.

    Writing it costs no system call and wakes no process, so it does not disturb the timing.
    """

    _LAYOUT = struct.Struct("=ddii")
    SIZE = _LAYOUT.size

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, self.SIZE)

    def begin(self, step: StepKind, index: int, allowed_s: float) -> None:
        self._memory[:] = self._LAYOUT.pack(time.monotonic() + allowed_s, allowed_s, step, index)

    def extend(self, seconds: float) -> None:
        struct.pack_into("=d", self._memory, 0, self._LAYOUT.unpack(self._memory)[0] + seconds)

    def overdue(self) -> bool:
        return bool(time.monotonic() > self._LAYOUT.unpack(self._memory)[0])

    def current(self) -> tuple[StepKind, int, float]:
        """The step, the impl that it is for, and the seconds that it was allowed."""
        _, allowed_s, step, index = self._LAYOUT.unpack(self._memory)
        return StepKind(step), index, allowed_s
