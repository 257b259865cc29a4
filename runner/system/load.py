"""Notices other work on the machine while a case is timed."""

import os
import time

import psutil

# The system counts processor time in ticks of 10 ms, so a shorter look says nothing.
SHORTEST_LOOK_S = 0.25


class LoadMeter:
    def __init__(self) -> None:
        self._begun, self._others = time.monotonic(), _others_seconds()

    def warnings(self) -> list[str]:
        elapsed = time.monotonic() - self._begun
        if elapsed < SHORTEST_LOOK_S:
            return []
        busy_cores = (_others_seconds() - self._others) / elapsed
        return ["other processes were busy"] if busy_cores > max(0.5, (os.cpu_count() or 1) / 8) else []

    def was_busy(self) -> bool:
        """Waits, if need be, until it has looked for long enough."""
        time.sleep(max(self._begun + SHORTEST_LOOK_S - time.monotonic(), 0))
        return bool(self.warnings())


def _others_seconds() -> float:
    """Processor time that others have had, with what a hypervisor took."""
    times = psutil.cpu_times()
    busy = ("user", "nice", "system", "irq", "softirq", "steal")
    return sum(float(getattr(times, name, 0)) for name in busy) - time.process_time()
