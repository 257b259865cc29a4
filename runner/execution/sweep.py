"""Many cases as one run on this machine, from the checks before the first to the last row."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from runner.core.case import Case
from runner.core.errors import UsageError
from runner.core.outcome import SOURCES
from runner.core.rows import Row
from runner.execution import preflight, tuning
from runner.execution.kernel_code import KernelCode
from runner.execution.project import Project
from runner.execution.protocol import OBSERVERS, Executor
from runner.execution.session import repeated
from runner.results import store
from runner.results.store import Run
from runner.system import allocator, digests, machine

Record = dict[str, Any]  # what run.json holds
Progress = Callable[[int, int, str], None]  # how many are done, of how many, and what is going on


class Sweep(Protocol):
    @property
    def kernels(self) -> Collection[str]:
        """The files of code of the kernels that were loaded."""

    def measure(self, progress: Progress) -> str | None:
        """Measures what the run lacks. Returns why rows are still missing, if any are."""


def new_record(cases: Sequence[Case], project: Project, repeats: int) -> Record:
    return {
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "machine": machine.describe({}),
        "versions": _versions(cases),
        "allocator": allocator.POLICY,
        "ceilings": {},
        "folder": os.getcwd(),
        "config_dirs": project.config_dirs,
        "own_ops": project.own_ops,
        "repeats": repeats,
        "finished": False,
    }


def check_versions(record: Record, cases: Sequence[Case]) -> None:
    if differing := machine.differences(record["versions"], _versions(cases)):
        raise UsageError(f"cannot resume with other library versions: {', '.join(differing)}")


def check_sources(record: Record) -> None:
    changed = [path for path, digest in record.get(SOURCES, {}).items() if digests.of_file(path) != digest]
    if changed:
        raise UsageError(
            f"cannot resume: {', '.join(changed)} changed after rows were measured; "
            "undo that, or begin a new run"
        )


def observers(run: Run | None, code: KernelCode) -> list[tuple[Any, ...]]:
    return [(f"{OBSERVERS}.profiling.Profiling", run and run.folder / store.TRACES), *code.observers()]


class LocalSweep:
    def __init__(
        self, cases: Sequence[Case], record: Record, executor: Executor, project: Project, run: Run | None
    ) -> None:
        self.record, self._cases, self._code = record, cases, KernelCode(run, record)
        kind = tuning.session_kind(any(case.budget for case in cases))
        self.session = kind(executor, project, observers(run, self._code), run)

    @property
    def kernels(self) -> Collection[str]:
        return self.session.marks.get("kernels", ())

    @property
    def cases(self) -> list[Case]:
        """Those of one repeat that can be measured here."""
        return [case for case in self._cases if case.runs_on(self.session.hardware)]

    @property
    def run(self) -> Run:
        """A command's sweep always has one."""
        assert self.session.run
        return self.session.run

    def finish(self) -> None:
        self.record["finished"] = True
        if self.session.run:
            self.session.run.amend(finished=True)

    def begin(self, named: Collection[str], edited: Sequence[Path], meanwhile: Callable[[], None]) -> None:
        """An absent device is an error, unless the sweep has another. The user asked for those `named`."""
        session = self.session
        with self._stopped_on_error():
            session.executor.start()
            meanwhile()
            found = preflight.find_devices(self._cases, session.executor)
            session.hardware = preflight.present(found, required=True)
            for message in preflight.absent(found, named).values():
                logging.getLogger(__name__).info(
                    f"{message}; measuring on {', '.join(session.hardware)} only"
                )
            self._check(edited)
            self._code.keep_copies(edited)
            self.record |= {"machine": machine.describe(session.hardware)}
            if session.run:
                session.run.save_record(self.record | {"git_commit": machine.git_commit()})

    def resume(self) -> None:
        session, devices = self.session, self.record["machine"]["devices"]
        self._cases = [case for case in self._cases if case.device.name in devices]
        with self._stopped_on_error():
            session.hardware = preflight.present(preflight.find_devices(self._cases, session.executor))
            if differing := machine.differences(devices, session.hardware):
                raise UsageError(f"cannot resume on other hardware: {', '.join(differing)}")
            self._check(self._code.manual)

    def rows(self, progress: Progress = lambda done, total, doing: None) -> Iterator[Row]:
        """Measures what the run lacks, a case at a time."""
        cases = list(repeated(self._cases, self.record["repeats"]))
        total = sum(1 for _ in self.session.missing(cases))
        try:
            for done, case in enumerate(self.session.missing(cases)):
                progress(done, total, f"{case.op} {case.variant} {case.dtype.name} {case.device.name}")
                self.session.report = functools.partial(_with_label, progress, done, total, case.label)
                yield from self.session.measure(case)
            self.finish()
        finally:
            self.session.executor.stop()

    def measure(self, progress: Progress) -> None:
        for _ in self.rows(progress):
            pass

    def _check(self, edited: Sequence[Path]) -> None:
        present = [case for case in self._cases if case.device.name in self.session.hardware]
        self._code.require_an_editor(present)
        self._code.check(edited, present, self.session.executor)
        preflight.check_loading(present, self.session.project, self.session.executor)

    @contextlib.contextmanager
    def _stopped_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.session.executor.stop()
            raise


def _with_label(progress: Progress, done: int, total: int, label: str, standing: str) -> None:
    progress(done, total, f"{standing} ({label})")


def _versions(cases: Sequence[Case]) -> dict[str, str]:
    return machine.versions({name for case in cases for impl in case.impls for name in impl.needs.packages})
