"""Warms impls up and times them in turns."""

import contextlib
import gc
import random
import time
from collections.abc import Callable, Iterator

from runner.core import stats
from runner.core.case import Timing
from runner.core.outcome import Timed
from runner.system.load import LoadMeter
from runner.worker.timers.base import TimedCall, Timer, calls_in

Turn = Callable[[int], tuple[float, float] | None]  # an impl's times in one round, or None if it has failed

# Warm-up goes on while a batch is this much faster than all before it.
STILL_WARMING = 0.9
MOST_WARMUP_BATCHES = 50


def warm_up(call: TimedCall, timer: Timer, timing: Timing) -> None:
    """Runs until the time is steady, and leaves an estimate of it in `call`."""
    begun = time.perf_counter()
    call.call_s = min(timer.back_to_back(call, 1) for _ in range(timing.warmup or 1))
    if timing.warmup is not None:
        return
    for _ in range(MOST_WARMUP_BATCHES):
        spent = time.perf_counter() - begun
        if spent > timing.budget_s / 10 + timing.warmup_s:
            return
        calls = 1 if call.undo else calls_in(max(timing.sample_s, timing.warmup_s / 4), call.call_s)
        latest, best = timer.back_to_back(call, calls), call.call_s
        call.call_s = min(latest, best)
        if latest > STILL_WARMING * best and time.perf_counter() - begun >= timing.warmup_s:
            return


def take_turns(impls: list[Timed], turn: Turn, timing: Timing) -> list[str]:
    """Adds each impl's samples, and what ended them. Returns notes for all their rows."""
    load = LoadMeter()
    with _without_collecting():
        stopped = _rounds({timed.index: timed for timed in impls}, turn, timing)
    for timed in impls:
        timed.stopped = stopped
    return load.warnings()


def _rounds(samples: dict[int, Timed], turn: Turn, timing: Timing) -> str:
    """Stopping looks at the width of each interval alone, never at who is ahead."""
    begun, rounds, next_look = time.perf_counter(), 0, timing.rounds
    shuffle = random.Random().sample
    while samples:
        for index in shuffle(list(samples), len(samples)):
            if (times := turn(index)) is None:
                del samples[index]
            else:
                samples[index].work_s.append(max(times[0], 1e-9))
                samples[index].call_s.append(max(times[1], 1e-9))
        rounds += 1
        spent = (time.perf_counter() - begun) / max(len(samples), 1)

        if timing.iters:
            if rounds == timing.iters:
                return "iters"
        elif spent >= timing.min_time_s:
            limit = timing.max_time_s if rounds >= timing.rounds else timing.budget_s
            over = spent >= limit and rounds >= min(stats.FEWEST_ROUNDS, timing.rounds)
            if over or rounds >= next_look:
                next_look = rounds + rounds // 8 + 1
                if all(stats.is_tight(one.work_s, timing.precision) for one in samples.values()):
                    return "precision"
                if over:
                    return "budget"
    return "failure"


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
