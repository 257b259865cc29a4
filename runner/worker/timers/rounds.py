"""Warms impls up and times them in turns."""

import random
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import NamedTuple

from runner.core import stats
from runner.core.case import Timing
from runner.system.collector import without_collecting
from runner.system.load import LoadMeter
from runner.worker.timers.base import Reading, TimedCall, Timer, calls_in

Turn = Callable[[int], Reading | None]  # an impl's time in one round, or None if it has failed

# Warm-up goes on while a batch is this much faster than all before it.
STILL_WARMING = 0.9
MOST_WARMUP_BATCHES = 50


class Rounds(NamedTuple):
    samples: dict[int, list[float]]  # of the impls that have not failed
    stopped: str
    notes: list[str]  # for all their rows


def warm_up(call: TimedCall, timer: Timer, timing: Timing) -> None:
    """Runs until the time is steady, and leaves an estimate of it in `call`."""
    begun = perf_counter()
    call.call_s = min(timer.back_to_back(call, 1).seconds for _ in range(timing.warmup or 1))
    if timing.warmup is not None:
        return
    for _ in range(MOST_WARMUP_BATCHES):
        spent = perf_counter() - begun
        if spent > timing.budget_s / 10 + timing.warmup_s:
            return
        calls = 1 if call.undo else calls_in(max(timing.sample_s, timing.warmup_s / 4), call.call_s)
        latest, best = timer.back_to_back(call, calls).seconds, call.call_s
        call.call_s = min(latest, best)
        if latest > STILL_WARMING * best and perf_counter() - begun >= timing.warmup_s:
            return


def take_turns(indices: Iterable[int], turn: Turn, timing: Timing) -> Rounds:
    load, samples = LoadMeter(), {index: list[float]() for index in indices}
    with without_collecting():
        stopped = _rounds(samples, turn, timing)
    return Rounds(samples, stopped, load.warnings())


def _rounds(samples: dict[int, list[float]], turn: Turn, timing: Timing) -> str:
    """Stopping looks at the width of each interval alone, never at who is ahead."""
    begun, rounds, next_look = perf_counter(), 0, timing.rounds
    shuffle, unread = random.Random().sample, {index: list[Reading]() for index in samples}

    def read() -> None:
        for index, seconds in samples.items():
            seconds += [max(reading(), 1e-9) for reading in unread[index]]
            unread[index].clear()

    while samples:
        for index in shuffle(list(samples), len(samples)):
            if reading := turn(index):
                unread[index].append(reading)
            else:
                del samples[index]
        rounds += 1
        spent = (perf_counter() - begun) / max(len(samples), 1)

        if timing.iters:
            if rounds == timing.iters:
                read()
                return "iters"
        elif spent >= timing.min_time_s:
            limit = timing.max_time_s if rounds >= timing.rounds else timing.budget_s
            over = spent >= limit and rounds >= min(stats.FEWEST_ROUNDS, timing.rounds)
            if over or rounds >= next_look:
                next_look = rounds + rounds // 8 + 1
                read()
                if all(stats.is_tight(one, timing.precision) for one in samples.values()):
                    return "precision"
                if over:
                    return "budget"
    return "failure"
