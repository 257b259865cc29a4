"""Chooses which config to try next: Optuna's TPE, over the position of each value in its list."""

import contextlib
import functools
import itertools
import math
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from runner.core.space import Point, Space, TooConstrained

RANDOM_TRIES = 10
# A space with no more configs than this is listed, where the budget is a time.
MOST_LISTED = 10
# A proposal that was tried, or that `where` refuses, gives way to a neighbour. Every so many misses, one
# more step is taken.
MOST_MISSES, MISSES_PER_STEP = 240, 12
# A search that began from earlier winners ends after so many tries in a row that gain less than this share.
PATIENCE, LEAST_GAIN = 16, 0.02


class Search:
    """`ask` for points and `tell` their costs. A failure costs infinity, and no point comes twice."""

    def __init__(
        self,
        space: Space,
        shape: Mapping[str, Any],
        tries: int | None,
        seed: int,
        first: Iterable[Point] = (),
        winners: Iterable[Point] = (),
    ) -> None:
        """`first`, and then the `winners` of earlier searches, are tried before any other."""
        self._space, self._shape, self._tries, self._seed = space, shape, tries, seed
        self._random, winners = random.Random(seed), list(filter(self._allows, winners))
        self._first, self._is_warm = [*filter(self._allows, first), *winners], bool(winners)
        self.costs: dict[Point, float] = {}
        self._asked: set[Point] = set()
        self._study: Any = None
        self._told = 0  # how many of the costs the study has
        self._walk = functools.partial(space.points, shape, barren=set())
        listed, self.is_whole = list(itertools.islice(self._walk(), 1)), False
        with contextlib.suppress(TooConstrained):
            listed = list(itertools.islice(self._walk(), (most := tries or MOST_LISTED) + 1))
            self.is_whole = len(listed) <= most
        self._first += listed * self.is_whole

    @property
    def tries_left(self) -> float:
        """At most, unless one of them gains."""
        if self.is_whole:
            return len(set(self._first) - self._asked)
        left = (self._tries or math.inf) - len(self._asked)
        if self._is_warm:
            best, last_gain = math.inf, len(set(self._first))
            for count, cost in enumerate(self.costs.values(), 1):
                if cost < best * (1 - LEAST_GAIN):
                    best, last_gain = cost, max(last_gain, count)
            left = min(left, last_gain + PATIENCE - len(self._asked)) if best < math.inf else left
        return max(left, 0)

    def ask(self, count: int = 1) -> list[Point]:
        """Fewer than `count` if the search ends before."""
        points: list[Point] = []
        for _ in range(int(min(count, self.tries_left))):
            if (point := next((one for one in self._candidates() if self._is_open(one)), None)) is None:
                break
            self._asked.add(point)
            points.append(point)
        return points

    def tell(self, point: Point, cost: float) -> None:
        self._asked.add(point)
        self.costs[point] = cost

    def _candidates(self) -> Iterator[Point]:
        yield from self._first
        proposed = self._proposal()
        yield proposed
        sizes = list(map(len, self._space.params.values()))
        axes = [axis for axis, size in enumerate(sizes) if size > 1]
        for miss in range(MOST_MISSES):
            near = list(proposed)
            for axis in self._random.choices(axes, k=1 + miss // MISSES_PER_STEP):
                near[axis] = min(max(near[axis] + self._random.choice((-1, 1)), 0), sizes[axis] - 1)
            yield tuple(near)
        with contextlib.suppress(TooConstrained):
            yield from self._walk(self._random)
        with contextlib.suppress(TooConstrained):
            yield from self._walk()

    def _proposal(self) -> Point:
        import optuna  # it takes a third of a second, and a small space does without it

        axes: dict[str, Any] = {
            name: optuna.distributions.IntDistribution(0, len(values) - 1)
            for name, values in self._space.params.items()
        }
        with _quiet(optuna):
            if not self._study:
                random_tries = RANDOM_TRIES // 2 if self._is_warm else RANDOM_TRIES
                seed = (self._seed + len(self.costs)) % 2**32
                sampler = optuna.samplers.TPESampler(
                    seed=seed, multivariate=True, n_startup_trials=random_tries
                )
                self._study = optuna.create_study(sampler=sampler)
            for point, cost in itertools.islice(self.costs.items(), self._told, None):
                params = dict(zip(axes, point, strict=True))
                self._study.add_trial(optuna.create_trial(params=params, distributions=axes, value=cost))
            self._told = len(self.costs)
            trial = self._study.ask(axes)
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # which the sampler ignores
        return tuple(trial.params[name] for name in axes)

    def _is_open(self, point: Point) -> bool:
        return point not in self._asked and self._allows(point)

    def _allows(self, point: Point) -> bool:
        return self._space.allows(self._space.config(point), self._shape)


@contextlib.contextmanager
def _quiet(optuna: Any) -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(level)
