"""Measures cases in a worker, and stores each one's rows as it ends."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from runner import preflight, progress
from runner.protocol import CodeFiles, Failure
from runner.results import rows, store
from runner.results.store import Run
from runner.spec import CaseSpec
from runner.supervisor import Supervisor


class Session:
    def __init__(
        self,
        run: Run,
        folders: tuple[Path, ...],
        code: CodeFiles,
        stored: Iterable[rows.Row] = (),
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """`stored` are rows that need no measuring, besides those of `run`. `tick` is the supervisor's."""
        self.run, self.folders, self.code = run, folders, code
        self.supervisor = Supervisor(folders, run.folder / store.LOG, tick)
        self.hardware: dict[str, str] = {}  # of the devices that are present
        self.kernels: set[str] = set()  # see `Finished.kernels`
        self._stored = set(map(rows.key_of, itertools.chain(run.rows(), stored)))
        self._ceilings: set[str] = set()
        self._repeat: int | None = None
        self._announce: Callable[[CaseSpec], None] = lambda case: None

    def missing(self, cases: Iterable[CaseSpec]) -> Iterator[CaseSpec]:
        """The cases that can be measured here and lack a row."""
        for case in cases:
            if case.device.name in self.hardware and not self._stored.issuperset(keys_of(case)):
                yield case

    def measure(self, cases: Iterable[CaseSpec]) -> None:
        for case in self.missing(cases):
            if self._repeat not in (None, case.repeat):
                self.supervisor.stop()
            self._repeat = case.repeat
            self._announce(case)
            self._measure(case)

    @contextlib.contextmanager
    def progress(self, total: int) -> Iterator[None]:
        with progress.bar(total) as show:
            begun = itertools.count()
            self._announce = lambda case: show(
                next(begun), f"{case.op} {case.variant} {case.dtype.name} {case.device.name}"
            )
            yield

    def _measure(self, case: CaseSpec) -> None:
        """A case that has some rows already is timed whole, since speed-ups need paired rounds."""
        reasons = {
            index: preflight.unmet_need(case, impl, self.folders) for index, impl in enumerate(case.impls)
        }
        skipped = [Failure(index, "skipped", reason) for index, reason in reasons.items() if reason]
        with store.writing(self.run.folder / store.LOG):
            failures, finished, replaced = self.supervisor.measure(case, skipped, self.code)
        self.kernels |= finished.kernels
        made = rows.of_case(case, failures, finished, replaced, self.hardware[case.device.name])
        self.run.append([row for row in made if rows.key_of(row) not in self._stored])
        self._stored.update(map(rows.key_of, made))
        if finished.ceilings:
            self._record_ceilings(case, dict(finished.ceilings))

    def _record_ceilings(self, case: CaseSpec, ceilings: dict[str, float]) -> None:
        if "tflop_per_s" in ceilings:
            ceilings[f"{case.dtype.name}_tflop_per_s"] = ceilings.pop("tflop_per_s")
        device = case.device.name + (
            f", {case.settings['threads']} threads" if case.device.name == "cpu" else ""
        )
        if (news := repr((device, ceilings))) not in self._ceilings:
            self._ceilings.add(news)
            record = self.run.record()
            record["ceilings"].setdefault(device, {}).update(ceilings)
            self.run.save_record(record)


def keys_of(case: CaseSpec) -> Iterator[tuple[Any, ...]]:
    return (rows.key_of(rows.identity(case, impl)) for impl in case.impls)


def repeated(cases: list[CaseSpec], repeats: int) -> Iterator[CaseSpec]:
    """The whole sweep once for each repeat, so that a case's repeats are spread over time."""
    return (dataclasses.replace(case, repeat=repeat) for repeat in range(repeats) for case in cases)
