"""Turns cases into rows, and stores each case's rows as it ends."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from runner.core import blame, rows
from runner.core.case import Case, Impl
from runner.core.errors import UsageError
from runner.core.outcome import SOURCES, Failure, Finished, Mark
from runner.core.rows import Row
from runner.execution import preflight
from runner.execution.project import Project
from runner.execution.protocol import MEASURE, Executor, WorkerLost
from runner.results.store import Run


class StoredRows:
    def __init__(self, stored: Iterable[Row]) -> None:
        self._keys: set[tuple[Any, ...]] = set()
        for row in stored:
            self.add([row])

    def add(self, made: Iterable[Row]) -> list[Row]:
        """Returns those that are new."""
        fresh = {key: row for row in made if (key := rows.repeat_key_of(row)) not in self._keys}
        self._keys.update(fresh, ((rows.case_of(row), row["impl"]) for row in fresh.values()))
        return list(fresh.values())

    def has(self, case: Case) -> bool:
        """Which configs of a tuned impl get rows is not known beforehand, so any will do."""
        wanted = (rows.identity(case, impl) | {"settings": case.settings} for impl in case.impls)
        return self._keys.issuperset(
            (rows.case_of(row), impl.name) if impl.is_tuned else rows.repeat_key_of(row)
            for row, impl in zip(wanted, case.impls, strict=True)
        )


class Session:
    def __init__(
        self,
        executor: Executor,
        project: Project,
        observers: Sequence[tuple[Any, ...]] = (),
        run: Run | None = None,
        stored: Iterable[Row] = (),
    ) -> None:
        """`stored` are rows that need no measuring, besides those of `run`. With no run, no file is made."""
        self.executor, self.project, self.run, self._observers = executor, project, run, observers
        self.hardware: dict[str, str] = {}  # of the devices that are present
        self.ceilings: dict[str, dict[str, float]] = {}
        self.marks: dict[str, set[str]] = {}  # what observers have said of the whole run
        self._sources: dict[str, str] = {}  # their digests, by path
        self.tracebacks: dict[str, str] = {}  # the last of each impl that raised, by its label
        self._stored = StoredRows(itertools.chain(run.rows() if run else (), stored))
        self._has_module = functools.cache(project.has_module)
        self._repeat: int | None = None
        self.report: Callable[[str], None] = lambda standing: None  # told how a long case is going

    def missing(self, cases: Iterable[Case]) -> Iterator[Case]:
        """The cases that can be measured here and lack a row."""
        return (case for case in cases if case.runs_on(self.hardware) and not self._stored.has(case))

    def measure(self, case: Case) -> list[Row]:
        """One row for each impl. A case that has some already is timed whole, since speed-ups need pairs."""
        self._ready(case)
        return self._keep(case, *self._measured(case))

    def _ready(self, case: Case) -> None:
        if self._repeat not in (None, case.repeat):
            self.renew()
        self._repeat = case.repeat
        if case.device.name not in self.hardware:
            self.hardware |= preflight.present(preflight.find_devices([case], self.executor), required=True)

    def _unmet_need(self, case: Case, impl: Impl) -> str | None:
        return preflight.unmet_need(case, impl, self._has_module)

    def _measured(self, case: Case, known: Sequence[Failure] = ()) -> tuple[list[Row], Finished]:
        events: list[Failure | Mark] = [
            Failure(index, "skipped", reason)
            for index, impl in enumerate(case.impls)
            if (reason := self._unmet_need(case, impl))
        ]
        events += known
        finished = self._until_all_are_answered(case, events)
        failures = [event for event in events if isinstance(event, Failure)]
        self._take(marks := {event for event in events if isinstance(event, Mark)})
        self.tracebacks |= {case.impls[one.index].label: one.traceback for one in failures if one.traceback}
        return rows.of_case(case, failures, finished, marks, self.hardware[case.device.name]), finished

    def _take(self, marks: Collection[Mark]) -> None:
        self._keep_sources(marks)
        for mark in marks:
            if mark.index is None:
                self.marks.setdefault(mark.column, set()).add(mark.value)

    def _keep(self, case: Case, made: list[Row], finished: Finished) -> list[Row]:
        fresh = self._stored.add(made)
        if self.run:
            self.run.append(fresh)
        self._keep_ceilings(case, finished.ceilings)
        return made

    def renew(self) -> None:
        """The next case gets a fresh worker, whichever repeat it is of."""
        self.executor.stop()
        self._repeat = None

    def _keep_sources(self, marks: Iterable[Mark]) -> None:
        """A new worker or a new build reads the code anew, and it may have been edited meanwhile."""
        if not (seen := sorted(json.loads(mark.value) for mark in marks if mark.column == SOURCES)):
            return
        known = self._sources = self.run.record().get(SOURCES, {}) if self.run else self._sources
        count = len(known)
        if changed := {path: None for path, digest in seen if known.setdefault(path, digest) != digest}:
            raise UsageError(f"{', '.join(changed)} changed during the run; undo that, or begin a new run")
        if self.run and len(known) > count:
            self.run.amend(**{SOURCES: known})

    def _until_all_are_answered(self, case: Case, events: list[Failure | Mark]) -> Finished:
        """After a lost worker, the impls that remain start again together."""
        finished = Finished()

        def pending() -> list[int]:
            failed = {event.index for event in events if isinstance(event, Failure)}
            return sorted({*range(len(case.impls))} - failed - {one.index for one in finished.timed})

        while waiting := pending():
            if any(isinstance(event, Mark) and event.value == blame.UNPROBED for event in events):
                case = case.without_probes()
            try:
                finished = self.executor.ask(MEASURE, case, waiting, self._observers, listen=events.append)
            except WorkerLost as lost:
                events += blame.failures(case, pending(), lost.step, lost.failure)
            if finished.spent:
                self.executor.stop()
        return finished

    def _keep_ceilings(self, case: Case, found: dict[str, float]) -> None:
        name = f"cpu, {case.settings['threads']} threads" if case.device.name == "cpu" else case.device.name
        if not found.items() <= self.ceilings.get(name, {}).items():
            self.ceilings.setdefault(name, {}).update(found)
            if self.run:
                stored = self.run.record()["ceilings"]
                self.run.amend(ceilings=stored | {name: stored.get(name, {}) | found})


def repeated(cases: Sequence[Case], repeats: int) -> Iterator[Case]:
    """The whole sweep once for each repeat, so that a case's repeats are spread over time."""
    return (dataclasses.replace(case, repeat=repeat) for repeat in range(repeats) for case in cases)
