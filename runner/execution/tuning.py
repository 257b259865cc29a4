"""A session that first searches for the best configs of each impl that is tuned, and then has them meet."""

import contextlib
import dataclasses
import time
from typing import Any

from runner.core.case import Case, Impl
from runner.core.outcome import Failure, Tried
from runner.core.rows import Row
from runner.core.space import Config
from runner.execution.protocol import TRYOUT, WorkerLost
from runner.execution.session import Session
from runner.execution.tryouts import Hopeless, Tryouts
from runner.results import tuned
from runner.results.tuned import TRIES, TUNED, WINNERS, Record
from runner.tuning.contest import Contest


class TuningSession(Session):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.records: dict[str, list[Record]] = {
            name: tuned.read(self.run.whole, name) if self.run else [] for name in (TRIES, WINNERS)
        }

    def measure(self, case: Case) -> list[Row]:
        """If the checks refuse all of an impl's finalists, the next best meet. Only that is stored."""
        self._ready(case)
        contests = {
            index: self._contest(case, index)
            for index, impl in enumerate(case.impls)
            if impl.is_tuned and not self._unmet_need(case, impl)
        }
        for index, contest in contests.items():
            if case.impls[index].name == case.baseline:
                case = _judged_by(case, contest.default)
        for index, contest in contests.items():
            self._hold(contest, case, index)
        while True:
            final, known = _final(case, contests)
            made, finished = self._measured(final, known)
            refused = [one for contest in contests.values() for one in contest.refused(made)]
            for record in refused:
                self._store(TRIES, record)
            entries = {index: contest.winner(made) for index, contest in contests.items()}
            if not refused or all(entries[index] or not one.finalists() for index, one in contests.items()):
                break
        for entry in filter(None, entries.values()):
            self._store(WINNERS, entry)
            if self.run:  # so that a run that is killed has it too
                self.run.write(TUNED, tuned.as_text(self.records[WINNERS]))
        return self._keep(case, made, finished)

    def _contest(self, case: Case, index: int) -> Contest:
        defaults = {}
        with contextlib.suppress(WorkerLost):  # a try will say so
            defaults = self.executor.ask(f"{TRYOUT}.defaults", case, index)
        return Contest(case, case.impls[index], defaults, self.records[TRIES], self.records[WINNERS])

    def _hold(self, contest: Contest, case: Case, index: int) -> None:
        tryouts = Tryouts(self.executor, case, index, self._observers, lambda mark: self._take([mark]))
        tryouts.best_s, tryouts.best_call_s = contest.least("time_us") / 1e6, contest.least("call_us") / 1e6
        try:
            with contextlib.suppress(Hopeless):  # the rows will say why
                self._search(contest, tryouts)
            tryouts.close()
        except BaseException:
            tryouts.stop()
            raise

    def _search(self, contest: Contest, tryouts: Tryouts) -> None:
        last = time.monotonic()
        while configs := contest.ask(tryouts.width):
            for config, outcome in zip(configs, tryouts.run(configs), strict=True):
                seconds = -last + (last := time.monotonic())
                self._store(TRIES, contest.tell(config, _figures(outcome), seconds))
                self.report(contest.standing())
                if contest.seconds_left <= 0:
                    return
            tryouts.widen(contest.tries_left)

    def _store(self, name: str, record: Record) -> None:
        self.records[name].append(record)
        if self.run:
            tuned.append(self.run, name, record)


def session_kind(is_tuning: bool) -> type[Session]:
    return TuningSession if is_tuning else Session


def _judged_by(case: Case, default: Config) -> Case:
    """A baseline that stands in for a reference does so with its default, which its author has tried."""
    old = next((impl.reference for impl in case.impls if impl.reference.is_baseline), None)
    if old is None:
        return case
    new = dataclasses.replace(old, params=default)
    impls = (dataclasses.replace(one, reference=new) if one.reference is old else one for one in case.impls)
    return dataclasses.replace(case, impls=tuple(impls))


def _figures(outcome: Tried | Failure) -> Record:
    if isinstance(outcome, Failure):
        return {"status": outcome.status, "reason": outcome.reason}
    return {
        "status": "ok",
        "time_us": outcome.seconds * 1e6,
        "call_us": outcome.call_s * 1e6,
        "samples": outcome.samples,
    }


def _final(case: Case, contests: dict[int, Contest]) -> tuple[Case, list[Failure]]:
    """The case with its finalists. An impl that has none gets the failure of its first try as its row."""
    impls, known = list[Impl](), list[Failure]()
    for index, impl in enumerate(case.impls):
        if index not in contests:
            impls.append(impl.at(impl.call.params))
        elif failed := contests[index].only_failure():
            config, record = failed
            known.append(Failure(len(impls), record["status"], record["reason"]))
            impls.append(impl.at(config))
        else:
            impls += map(impl.at, contests[index].entrants())
    return dataclasses.replace(case, impls=tuple(impls)), known
