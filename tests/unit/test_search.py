import math
import statistics
import time

import numpy as np
import pytest

import runner
from runner.core.space import Space
from runner.tuning.search import Search
from tests.support.landscapes import NAMES, Landscape


def searched(params, cost, **keys):
    """The best config, and all that were tried."""
    tried = []
    return runner.search(params, lambda **config: tried.append(config) or cost(**config), **keys), tried


def test_replayed_searches_come_within_2_percent_at_50_tries_and_1_at_100():
    at_50, at_100 = [], []
    for landscape in map(Landscape, NAMES):
        for seed in range(2):
            best, tried = searched(landscape.params, landscape.time, where=landscape.allows, seed=seed)
            assert len(tried) == len({tuple(one.values()) for one in tried}) == 100
            at_50.append(min(landscape.time(**one) for one in tried[:50]) / landscape.best)
            at_100.append(landscape.time(**best) / landscape.best)
    assert statistics.mean(at_50) < 1.02
    assert statistics.mean(at_100) < 1.01


def test_a_search_that_begins_from_winners_ends_early_unless_it_gains():
    def tries(cost):
        search = Search(Space({"a": range(40), "b": range(40)}), {}, 100, 0, winners=[(7, 7), (8, 8)])
        while points := search.ask():
            search.tell(points[0], cost(*points[0]))
        assert list(search.costs)[:2] == [(7, 7), (8, 8)]
        return len(search.costs)

    assert tries(lambda a, b: 1 + abs(a - 7) + abs(b - 7)) == 18
    assert tries(lambda a, b: 1 + abs(a - 30) + abs(b - 30)) > 18


def test_a_space_within_the_budget_is_tried_whole_however_many_configs_where_refuses():
    params = {"a": range(100), "b": range(100)}
    best, tried = searched(params, lambda a, b: -a, where=["a + b == 20"], budget=21)
    assert best == {"a": 20, "b": 0}
    assert sorted(one["a"] for one in tried) == list(range(21))


@pytest.mark.parametrize(
    ("params", "where"),
    [
        ({name: range(10) for name in "abcdefghi"}, ["a + i == 9", "b < c"]),
        ({"a": range(10**9)}, ["a % 7 == 0"]),
        (
            {name: range(1, 1001) for name in "abc"},
            ["a % 64 == 0", "b % 64 == 0", "a * b <= 16384", "c <= 4"],
        ),
    ],
)
def test_a_space_of_a_billion_configs_is_never_listed(params, where):
    _, tried = searched(params, lambda **config: sum(config.values()), where=where, budget=25)
    assert len({tuple(one.values()) for one in tried}) == 25
    assert all(eval(one, {}, config) for one in where for config in tried)


def test_a_branch_that_where_leaves_empty_is_searched_once():
    calls = []

    def where(a, b, c):
        calls.append(1)
        return a * b * c == 64

    runner.search(dict.fromkeys("abc", range(1, 33)), lambda a, b, c: a + b + c, where=where, budget=20)
    assert len(calls) < 1.5 * 32**3


def test_a_seed_repeats_its_search():
    runs = [
        searched({"a": range(99), "b": range(99)}, lambda a, b: a * b, budget=15, seed=n)[1]
        for n in (1, 1, 2)
    ]
    assert runs[0] == runs[1] != runs[2]


def test_a_cost_that_fails_uses_a_try_and_never_wins():
    def cost(a):
        return {0: None, 1: math.nan, 2: -math.inf}.get(a, a) if a != 3 else 1 / 0

    assert runner.search({"a": range(6)}, cost) == {"a": 4}
    with pytest.raises(runner.UsageError, match=r"none of 4 configs .* ZeroDivisionError"):
        runner.search({"a": range(4)}, cost)


def test_values_may_be_anything_and_a_constraint_that_divides_by_zero_fails():
    params = {"f": [min, max], "n": np.arange(4), "word": "one", "pair": [(1, 2), (3, 4)]}
    best = runner.search(params, lambda f, n, word, pair: f(pair) + n, where=[lambda n: 6 % n == 0, "6 // n"])
    assert best == {"f": min, "n": 1, "word": "one", "pair": (1, 2)}


def test_a_budget_may_be_a_time():
    _, tried = searched({"a": range(10**6)}, lambda a: time.sleep(0.1) or a, budget="0.25s")
    assert 1 <= len(tried) <= 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": "blok > 1"}, "'blok'.*did you mean 'block'"),
        ({"where": "block >"}, "cannot read"),
        ({"where": "block > 1 && block < 3"}, "write `and`"),
        ({"where": "ceil(block) > 1"}, "unknown function 'ceil'"),
        ({"where": "block < 'a'"}, "fails at block=1: TypeError"),
        ({"where": "block > 9"}, "no config"),
        ({"budget": 0}, "budget must be"),
        ({"budget": "2 weeks"}, "budget must be"),
        ({"params": {"block": []}}, "params.block has no values"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(runner.UsageError, match=message):
        runner.search(**{"params": {"block": [1, 2]}, "cost": lambda block: block} | keys)
