"""Has workers try the configs of one search. They compile at the same time, and are then timed in turn."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil

from runner.core.case import Case
from runner.core.outcome import Failure, Mark, StepKind, Tried
from runner.core.space import Config
from runner.execution.protocol import TRYOUT, Answer, Executor, WorkerLost
from runner.system import cpu

# TPE learns little from a larger batch.
MOST_WORKERS = 8
WORKER_BYTES = 2 << 30
# More workers are started where they would save this long.
WORTH_STARTING_S = 5.0
# Once a config has been right, a step may take so many times as long as the longest call, or else so long.
PATIENCE, LEAST_TIMEOUT_S = 10, 3.0


class Hopeless(Exception):
    """The inputs or the reference failed, so no config can be judged."""


@dataclass
class _Seat:
    executor: Executor
    is_open: bool = False  # whether its worker holds the case


class Tryouts:
    def __init__(
        self,
        executor: Executor,
        case: Case,
        index: int,
        observers: Sequence[tuple[Any, ...]],
        on_mark: Callable[[Mark], None],
    ) -> None:
        self._seats, self._case, self._index = [_Seat(executor)], case, index
        self._observers, self._on_mark = observers, on_mark
        self._compiles_s: list[float] = []
        self._longest_s = 0.0  # of the first calls of configs that were right
        self._may_widen = True
        self.best_s = self.best_call_s = math.inf

    @property
    def width(self) -> int:
        return len(self._seats)

    def run(self, configs: list[Config]) -> Iterator[Tried | Failure]:
        """At most `width` of them."""
        seats = self._seats[: len(configs)]
        for seat in seats:
            seat.executor.start()
        answers = [self._prepare(seat, config) for seat, config in zip(seats, configs, strict=True)]
        prepared = [self._outcome(seat, answer) for seat, answer in zip(seats, answers, strict=True)]
        for place, (seat, first) in enumerate(zip(seats, prepared, strict=True)):
            outcome = first
            if isinstance(first, Tried) and not first.is_hopeless:
                outcome = self._outcome(
                    seat, seat.executor.submit(f"{TRYOUT}.time", self.best_s, self.best_call_s)
                )
            is_hopeless = isinstance(outcome, Tried) and outcome.is_hopeless
            if self._seats[1:] and (
                is_hopeless or (isinstance(outcome, Failure) and outcome.status == "oom")
            ):
                self._narrow()  # the others may have taken the memory
                for config in configs[place:]:
                    yield from self.run([config])
                return
            if is_hopeless:
                raise Hopeless
            if isinstance(first, Tried) and isinstance(outcome, Tried):
                self._compiles_s.append(first.call_s - outcome.call_s)
                self._longest_s = max(self._longest_s, first.call_s)
                self.best_s, self.best_call_s = (
                    min(self.best_s, outcome.seconds),
                    min(self.best_call_s, outcome.call_s),
                )
            yield outcome

    def widen(self, tries_left: float) -> None:
        """If compiling takes long enough. The first try is left out, since it also pays for imports."""
        if self._may_widen and self._compiles_s[2:]:
            count = int(min(cpu.available_cores(), MOST_WORKERS, max(tries_left, 1)))
            if statistics.median(self._compiles_s[1:]) * tries_left * (1 - 1 / count) > WORTH_STARTING_S:
                more = range(min(count - 1, psutil.virtual_memory().available // WORKER_BYTES))
                self._seats += [_Seat(twin) for _ in more if (twin := self._seats[0].executor.twin())]
                self._may_widen = False

    def close(self) -> None:
        self._narrow()
        if (seat := self._seats[0]).is_open:
            self._outcome(seat, seat.executor.submit(f"{TRYOUT}.close"))

    def stop(self) -> None:
        for seat in self._seats:
            seat.executor.stop()

    def _narrow(self) -> None:
        while self._seats[1:]:
            self._seats.pop().executor.stop()

    def _prepare(self, seat: _Seat, config: Config) -> Answer:
        timeout_s = self._case.timing.timeout_s
        if self._longest_s:  # a config that takes far longer could not win, and is likely to hang
            timeout_s = min(timeout_s, math.ceil(max(PATIENCE * self._longest_s, LEAST_TIMEOUT_S)))
        opening = None if seat.is_open else (self._case, self._index, self._observers)
        seat.is_open = True
        return seat.executor.submit(f"{TRYOUT}.prepare", config, timeout_s, opening)

    def _outcome(self, seat: _Seat, answer: Answer) -> Tried | Failure:
        events: list[Failure | Mark] = []
        try:
            tried: Tried = answer(events.append)
        except WorkerLost as lost:
            tried = Tried(spent=True, is_hopeless=lost.step in (StepKind.INPUTS, StepKind.REFERENCE))
            events.append(
                replace(lost.failure, reason=lost.failure.reason.partition("; timing.timeout_s")[0])
            )
            if lost.step == StepKind.PROBE:
                self._case = self._case.without_probes()
        if tried.spent or tried.is_hopeless:
            seat.executor.stop()
            seat.is_open = False
        for mark in events:
            if isinstance(mark, Mark) and mark.index is None:
                self._on_mark(mark)
        failures = [event for event in events if isinstance(event, Failure)]
        return failures[0] if failures and not tried.is_hopeless else tried
