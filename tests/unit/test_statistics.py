import functools
import random

import pytest

from runner.core import stats
from runner.core.case import Timing
from runner.report.text import duration
from runner.worker.timers import rounds


def noisy(generator, scale, drift):
    """Times with a slow drift that all impls share, jitter, and a few large stalls."""
    return [
        scale * level * generator.lognormvariate(0, 0.04) * generator.choices([1, 3], [9, 1])[0]
        for level in drift
    ]


def winners(slowdown, trials=400):
    generator, found = random.Random(0), 0
    for _ in range(trials):
        drift = [1 + turn / 100 for turn in range(60)]
        found += (
            stats.verdicts([noisy(generator, 1, drift), noisy(generator, slowdown, drift)], 0.02)[0]
            == "winner"
        )
    return found / trials


def test_equal_impls_rarely_get_a_winner_and_a_tenth_slower_nearly_always_loses():
    assert winners(1.0) <= 0.01
    assert winners(1.1) >= 0.95


def test_a_certain_but_tiny_difference_is_a_tie():
    assert stats.verdicts([[1.0] * 60, [1.01] * 60, [2.0] * 60], 0.02) == ["tie", "tie", "slower"]


def test_too_few_rounds_name_no_winner():
    assert stats.verdicts([[1.0] * 7, [9.0] * 7], 0.02) == ["tie", "tie"]


@pytest.mark.parametrize(
    ("count", "confidence", "ranks"), [(8, 0.99, (1, 8)), (30, 0.95, (10, 21)), (100, 0.95, (40, 61))]
)
def test_the_interval_has_the_textbook_ranks(count, confidence, ranks):
    assert stats.median_interval(range(1, count + 1), confidence)[1:] == ranks


def test_drift_is_noticed():
    assert stats.drifted([1.0] * 30 + [1.3] * 30)
    assert not stats.drifted([1.0, 1.3] * 30)


@pytest.mark.parametrize(
    ("seconds", "timing", "expected"),
    [
        (lambda turn: 0.002, Timing(), ("precision", 60)),
        (lambda turn: 0.002 * (1 + turn // 2 % 2), Timing(max_time_s=0.299), ("budget", 100)),
        (lambda turn: 1.0 + turn, Timing(), ("budget", 8)),
        (lambda turn: 1.0, Timing(iters=5), ("iters", 5)),
    ],
)
def test_rounds_are_shuffled_and_stop_by_precision_or_budget(monkeypatch, seconds, timing, expected):
    taken, order = [], []
    monkeypatch.setattr(rounds, "perf_counter", lambda: sum(taken))

    def sample(index):
        order.append(index)
        taken.append(seconds(len(taken)))
        return functools.partial(float, taken[-1])

    samples, stopped, _ = rounds.take_turns([0, 1], sample, timing)

    assert (stopped, len(samples[0])) == expected
    assert len(samples[1]) == expected[1]
    assert len(order) < 100 or set(order[::2]) == {0, 1}


@pytest.mark.parametrize(
    ("microseconds", "text"), [(0.25, "250 ns"), (9.996, "10.0 µs"), (999.7, "1.00 ms"), (2.5e6, "2.50 s")]
)
def test_times_get_a_sensible_unit(microseconds, text):
    assert duration(microseconds) == text
