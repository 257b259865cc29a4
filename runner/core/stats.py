"""Medians with order-statistic intervals, and the rule that names a winner."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

WINNER_CONFIDENCE = 0.99
# With fewer rounds than this, no 99% interval of a median exists.
FEWEST_ROUNDS = 8
DRIFT = 1.10


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def median_interval(values: Sequence[float], confidence: float = 0.95) -> Interval:
    """It assumes no distribution. Too few values for `confidence` give their whole range."""
    ordered = sorted(values)
    skipped = _outside(len(ordered), confidence)
    return Interval(statistics.median(ordered), ordered[skipped], ordered[-1 - skipped])


def is_tight(values: Sequence[float], precision: float) -> bool:
    median, low, high = median_interval(values)
    return high - low <= 2 * precision * median


def ratio(above: Sequence[float], below: Sequence[float]) -> Interval:
    """The median ratio of rounds taken in pairs, so that what slowed a whole round cancels."""
    logs = [math.log(a / b) for a, b in zip(above, below, strict=True)]
    return Interval(*map(math.exp, median_interval(logs, WINNER_CONFIDENCE)))


def verdicts(rounds: Sequence[Sequence[float]], tie_below: float) -> list[str]:
    """For each impl of a case: `winner`, `tie` with others for first place, or `slower`."""
    if len(rounds) < 2:
        return [""] * len(rounds)

    def loses(times: Sequence[float], rival: Sequence[float]) -> bool:
        slowdown = ratio(times, rival)
        return len(times) >= FEWEST_ROUNDS and slowdown.low > 1 and slowdown.value >= 1 + tie_below

    fastest = min(rounds, key=statistics.median)
    fastest = next((rival for rival in rounds if loses(fastest, rival)), fastest)
    lost = [loses(times, fastest) for times in rounds]
    return ["slower" if behind else "winner" if lost.count(False) == 1 else "tie" for behind in lost]


def drifted(values: Sequence[float]) -> bool:
    """Whether the first and the last third clearly differ."""
    third = len(values) // 3
    if third < FEWEST_ROUNDS:
        return False
    faster, slower = sorted((median_interval(values[:third]), median_interval(values[-third:])))
    return slower.low > faster.high and slower.value > DRIFT * faster.value


@functools.cache
def _outside(count: int, confidence: float) -> int:
    """How many values may be dropped from each end: a quantile of the binomial distribution."""
    tail = 0.0
    for below in range(count // 2 + 1):
        ways = math.lgamma(count + 1) - math.lgamma(below + 1) - math.lgamma(count - below + 1)
        tail += math.exp(ways - count * math.log(2))
        if 2 * tail > 1 - confidence:
            return max(below - 1, 0)
    return 0
