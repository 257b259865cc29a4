"""Warms impls up and times them in turns."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from runner import stats
from runner.config.schema import Timing
from runner.worker.clock import Clock, Subject, calls_in

# Warm-up goes on while a batch is this much faster than all before it.
STILL_WARMING = 0.9
MOST_WARMUP_BATCHES = 50


@dataclass
class Samples:
    work_s: list[float] = field(default_factory=list)
    call_s: list[float] = field(default_factory=list)


def warm_up(subject: Subject, clock: Clock, timing: Timing) -> None:
    """Runs until the time is steady, and leaves an estimate of it in `subject`."""
    begun = time.perf_counter()
    if timing.warmup is not None:
        times = [clock.back_to_back(subject, 1) for _ in range(timing.warmup)]
        subject.call_s = min(times, default=subject.call_s)
        return
    subject.call_s = clock.back_to_back(subject, 1)
    for _ in range(MOST_WARMUP_BATCHES):
        spent = time.perf_counter() - begun
        if spent > timing.budget_s / 10 + timing.warmup_s:
            return
        calls = 1 if subject.reset else calls_in(max(timing.sample_s, timing.warmup_s / 4), subject.call_s)
        latest, best = clock.back_to_back(subject, calls), subject.call_s
        subject.call_s = min(latest, best)
        if latest > STILL_WARMING * best and time.perf_counter() - begun >= timing.warmup_s:
            return


def take_turns(
    samples: dict[int, Samples], sample: Callable[[int], tuple[float, float] | None], timing: Timing
) -> str:
    """Fills `samples` in shuffled rounds, and returns what ended them.

    `sample` gives None for an impl that has failed, which then leaves `samples`. Stopping looks at the width
    of each interval alone, never at who is ahead.
    """
    begun, rounds, next_look = time.perf_counter(), 0, timing.rounds
    shuffle = random.Random().sample
    while samples:
        for index in shuffle(list(samples), len(samples)):
            if (times := sample(index)) is None:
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
