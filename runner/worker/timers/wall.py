"""Wall time, for the CPU."""

import statistics
import time

from runner.core.case import Timing
from runner.worker.timers.base import TimedCall, Timer, calls_in

# A call longer than this refills the caches itself, and needs no untimed call before it.
PRIMED_BELOW_S = 0.02


class WallTimer(Timer):
    def sample(self, call: TimedCall, timing: Timing, cold: bool) -> tuple[float, float]:
        calls = 1 if timing.iters else calls_in(timing.sample_s, call.call_s)
        if cold:
            return self._one_call(call, cold=True), self._one_call(call, cold=False)
        if call.call_s < PRIMED_BELOW_S and not timing.iters:
            self._one_call(call, cold=False)  # the impl before this one has had the caches
        if call.undo:
            # Calls on their own output would drift to infinities or subnormal numbers, which are slow.
            seconds = statistics.fmean(self._one_call(call, cold=False) for _ in range(calls))
        else:
            seconds = self.back_to_back(call, calls)
        return seconds, seconds

    def _one_call(self, call: TimedCall, cold: bool) -> float:
        call.reset()
        if cold:
            self.device.flush_cache()
        work = call.work
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
