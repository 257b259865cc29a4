"""Wall time on the CPU."""

import functools
import itertools
import statistics
import time
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch._C import _autograd, _profiler

from runner import machine
from runner.config.schema import Timing
from runner.errors import UsageError
from runner.worker import allocator
from runner.worker.calls import Work
from runner.worker.clock import Clock, Subject, calls_in

# A call longer than this refills the caches itself, and needs no untimed call before it.
PRIMED_BELOW_S = 0.02
USUAL_CACHE_BYTES = 32 << 20


class CpuClock(Clock):
    def __init__(self, name: str) -> None:
        if ":" in name:
            raise UsageError(f"{name.partition(':')[0]} takes no number")
        self.device = torch.device("cpu")
        sizes = [
            path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")
        ]
        self.cache_bytes = max(
            (int(s[:-1]) << 10 for s in sizes if s.endswith("K")), default=USUAL_CACHE_BYTES
        )

    def hardware(self) -> str:
        return machine.processor()

    def synchronize(self) -> None:
        pass

    def sample(self, subject: Subject, timing: Timing, cold: bool) -> tuple[float, float]:
        calls = 1 if timing.iters else calls_in(timing.sample_s, subject.call_s)
        if cold:
            return self._one_call(subject, cold=True), self._one_call(subject, cold=False)
        if subject.call_s < PRIMED_BELOW_S and not timing.iters:
            self._one_call(subject, cold=False)  # the impl before this one has had the caches
        if subject.reset:
            # Calls on their own output would drift to infinities or subnormal numbers, which are slow.
            seconds = statistics.fmean(self._one_call(subject, cold=False) for _ in range(calls))
        else:
            seconds = self.back_to_back(subject, calls)
        return seconds, seconds

    def peak_bytes(self, work: Work) -> int | None:
        config = _profiler.ProfilerConfig(
            _profiler.ProfilerState.CPU,
            False,
            True,
            False,
            False,
            False,
            _profiler._ExperimentalConfig(),
        )
        # The legacy profiler starts in microseconds, where Kineto takes ten milliseconds.
        _autograd._enable_profiler_legacy(config)
        try:
            work()
        finally:
            threads = _autograd._disable_profiler_legacy()
        events = [event for thread in threads for event in thread if str(event.kind()) == "memory_alloc"]
        return max(itertools.accumulate((event.cpu_memory_usage() for event in events), initial=0))

    def checking(self) -> AbstractContextManager[None]:
        return allocator.poisoned()

    def end_case(self) -> None:
        vars(self).pop("_flush", None)

    @functools.cached_property
    def _flush(self) -> torch.Tensor:
        return torch.zeros(2 * self.cache_bytes // 4)

    def _one_call(self, subject: Subject, cold: bool) -> float:
        if subject.reset:
            subject.reset()
        if cold:
            self._flush.add_(1)
        work = subject.work
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
