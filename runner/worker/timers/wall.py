"""Wall time, for the CPU."""

import statistics
from time import perf_counter

from runner.core.case import Timing
from runner.worker.timers.base import Sample, TimedCall, Timer

# A call longer than this refills the caches itself, and needs no untimed call before it.
PRIMED_BELOW_S = 0.02
# A call longer than this is not measurably slowed by what overwriting a result does to the caches.
EXPOSED_ABOVE_S = 0.002


class WallTimer(Timer):
    clock = "wall"

    def once(self, call: TimedCall, cold: bool) -> float:
        return self._one_call(call, cold).seconds

    def times_calls_apart(self, cold: bool) -> bool:
        return cold

    def work_time(self, call: TimedCall, timing: Timing, cold: bool) -> Sample:
        if not cold:
            return self.call_time(call, timing)
        call.reset()
        return self._one_call(call, cold)._replace(is_exposed=True)

    def call_time(self, call: TimedCall, timing: Timing) -> Sample:
        calls, is_long = self._batch(call, timing), call.call_s > EXPOSED_ABOVE_S
        if call.call_s < PRIMED_BELOW_S and not timing.iters:  # the impl before this one has had the caches
            call.reset()
            call.discard(call.work()) if is_long else call.work()
        if not call.undo:
            return self.back_to_back(call, calls)._replace(is_exposed=is_long and calls == 1)
        # Calls on their own output would drift to infinities or subnormal numbers, which are slow.
        times = [self.back_to_back(call, 1).seconds for _ in range(calls - 1)]
        last = self.back_to_back(call, 1)
        return Sample(statistics.fmean([*times, last.seconds]), last.result, is_long and calls == 1)

    def _one_call(self, call: TimedCall, cold: bool) -> Sample:
        if cold:
            self.device.flush_cache()
        work = call.work
        start = perf_counter()
        result = work()
        return Sample(perf_counter() - start, result)
