"""Measures the working tree until its comparison with a revision, or with a stored run, is decided."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence

from runner.core import rows
from runner.core.case import Case
from runner.execution.sweep import LocalSweep, Progress
from runner.results import compare, runs
from runner.results.compare import Comparison, Rules
from runner.results.runs import Results

# A stored baseline's own noise remains, so over this many times its repeats gain little.
MOST_OVER_STORED = 4


class Gate:
    def __init__(self, new: LocalSweep, old: LocalSweep | Results, rules: Rules, budget_s: float) -> None:
        self._new, self._old, self._rules = new, old, rules
        self._sides = [old, new] if isinstance(old, LocalSweep) else [new]
        self._deadline = time.monotonic() + budget_s
        self.repeats = 0

    def decide(self, progress: Progress) -> Comparison:
        """Every case gets the run's `repeats`. One with an undecided row gets more, within the budget."""
        undecided = None
        with self._stopping():
            for repeat in itertools.count():
                self._measure(repeat, undecided, progress)
                self.repeats = repeat + 1
                if self.repeats < self._new.record["repeats"]:
                    continue
                for side in self._sides:
                    side.finish()
                comparison = compare.compare(self._results(self._old), self._results(self._new), self._rules)
                undecided = self._undecided(comparison)
                if not undecided or time.monotonic() > self._deadline:
                    return comparison
        raise AssertionError

    def _undecided(self, comparison: Comparison) -> set[tuple[object, ...]]:
        def is_open(change: compare.Change) -> bool:
            if self._rules.paired:
                return change.verdict in ("suspect", "unsure")
            wanted = ("suspect", "drifted", *["unsure"] * self._rules.fail_on_unsure)
            stored = (change.old or {}).get("repeats") or 1
            return change.verdict in wanted and stored > 1 and self.repeats < MOST_OVER_STORED * stored

        return {rows.case_of(one.row) for one in comparison.changes if one.gated and is_open(one)}

    def _measure(self, repeat: int, only: set[tuple[object, ...]] | None, progress: Progress) -> None:
        """On the CPU the sides take turns case by case, so that the machine's drift reaches both alike.

        A GPU drifts little, and may not admit two processes, so there one side follows the other.
        """
        sides = self._sides[:: -1 if repeat % 2 else 1]
        turns = [(side, case) for side in sides for case in side.cases if only is None or _key(case) in only]
        on_cpu = all(case.device.kind == "cpu" for _, case in turns)
        if on_cpu:
            order = {key: place for place, key in enumerate(dict.fromkeys(_key(case) for _, case in turns))}
            turns.sort(key=lambda turn: order[_key(turn[1])])
        self._renew(sides if on_cpu else [], is_first=repeat == 0)
        for done, (side, case) in enumerate(turns):
            if only is not None and done % len(sides) == 0 and on_cpu and time.monotonic() > self._deadline:
                break
            progress(done, len(turns), f"repeat {repeat + 1}: {case.op} {case.variant} {case.device.name}")
            for other in sides:
                if other is not side and not on_cpu:
                    other.session.executor.stop()
            side.session.measure(_for_repeat(case, repeat, is_checked=side is self._new and not repeat))

    def _renew(self, together: Sequence[LocalSweep], is_first: bool) -> None:
        """Neither worker is timed while the other is still starting."""
        for side in together:
            if not is_first:
                side.session.renew()
            side.session.executor.start()
        for side in together:
            side.session.executor.ask("runner.worker.diagnostics.import_problem", "torch")

    def _results(self, side: LocalSweep | Results) -> Results:
        return side if isinstance(side, Results) else runs.read(side.run.name)

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        finally:
            for side in self._sides:
                side.session.executor.stop()


def _key(case: Case) -> tuple[object, ...]:
    return rows.case_of(rows.identity(case, case.impls[0]) | {"settings": case.settings})


def _for_repeat(case: Case, repeat: int, is_checked: bool) -> Case:
    """The working tree gets every check once. Otherwise only the declared inputs are checked."""
    if not is_checked:
        impls = tuple(dataclasses.replace(impl, probes=False) for impl in case.impls)
        case = dataclasses.replace(
            case, impls=impls, timing=dataclasses.replace(case.timing, checked_calls=0)
        )
    return dataclasses.replace(case, repeat=repeat)
