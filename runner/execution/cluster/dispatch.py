"""The command's side of a launched run: it launches the tasks that lack rows, and waits for them."""

import contextlib
import functools
import logging
import time
import uuid
from collections import Counter
from collections.abc import Collection, Sequence

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from runner.config.command import quoted
from runner.config.compose import CONFIG_NAME, Composer
from runner.core.errors import UsageError, describe
from runner.execution.cluster import attempts, job, launchers, outcome, slurm
from runner.execution.cluster.launchers import Launcher
from runner.execution.sweep import Progress
from runner.results import store
from runner.results.store import Run

_log = logging.getLogger(__name__)
# The pause between two looks at the queue grows to this share of the time waited, within these limits.
PAUSE_SHARE, LEAST_PAUSE_S, MOST_PAUSE_S = 0.05, 0.5, 30.0
# For jobs to end once they are cancelled.
PATIENCE_S = 15.0


class NeverBegan(UsageError):
    """No job was launched, so there is no table to show."""


class Dispatch:
    def __init__(self, run: Run, composer: Composer, is_new: bool) -> None:
        self.run, self._composer, self._is_new = run, composer, is_new
        self.kernels: Collection[str] = ()
        self._launch = outcome.Launch(run, uuid.uuid4().hex[:12])
        self._begun = False  # whether a job may have started
        self._queued: list[str] = run.record().get("slurm_jobs", [])
        self._warned: set[str] = set()

    def measure(self, progress: Progress) -> str | None:
        catalog = self._composer.catalog
        try:
            self._check_idle()
            self._launch_all(attempts.unfinished(self.run, catalog), progress)
        except UsageError as error:
            if self._begun:
                raise
            if self._is_new:
                self.run.discard(launched=True)
            raise NeverBegan(*error.args) from None
        jobs = attempts.records(attempts.of_run(self.run))
        outcome.warn(jobs)
        self.kernels = {name for one in jobs for name in one.get("kernels", ())}
        self.run.amend(finished=not (lacking := attempts.unfinished(self.run, catalog)))
        return outcome.unfinished(self._launch, lacking)

    def _check_idle(self) -> None:
        """The jobs of a command that was killed go on without it."""
        if alive := slurm.arrays(self._on_slurm()):
            raise UsageError(
                f"{self.run.name} is still being measured by Slurm job {', '.join(alive)}; "
                f"wait, or end it: scancel {' '.join(alive)}"
            )
        if self._elsewhere():
            raise UsageError(f"{self.run.name} is still being measured by jobs of an earlier command")
        self._queued = []

    def _launch_all(self, tasks: Sequence[int], progress: Progress) -> None:
        """Every launcher's jobs are in Slurm's queue at once, unless a batch size holds some back."""
        record = self.run.record()
        work = []
        for launcher in (Launcher(**stored) for stored in record["launchers"]):
            places = set(launcher.jobs)
            if its := [task for task in tasks if task % len(record["jobs"]) in places]:
                launchers.check(launcher, self.run.folder, self._composer)
                work.append((launcher, its))
        self._settle()  # an earlier command may not have lived to do it
        try:
            for launcher, its in sorted(work, key=lambda one: one[0].kind != "slurm"):
                size = launcher.batch_size or slurm.MOST_IN_AN_ARRAY
                for first in range(0, len(its), size):
                    if first and launcher.batch_size:
                        self._wait(progress)
                    (self._submit if launcher.kind == "slurm" else self._run)(launcher, its[first:][:size])
            self._wait(progress)
        except BaseException:
            self._cancel()
            raise
        self._settle()

    def _submit(self, launcher: Launcher, tasks: list[int]) -> None:
        before = len(self._queued)
        try:
            with slurm.submitting(self._queued.append):
                self._multirun(launcher, tasks)
        except (HydraException, OmegaConfBaseException) as error:
            raise UsageError(f"the launcher cannot start: {describe(error)}") from None
        finally:
            self.run.amend(slurm_jobs=slurm.arrays(self._queued))
        ids = self._queued[before:]
        self._launch.slurm_ids |= dict(zip(tasks, ids[-len(tasks) :], strict=True))
        self._begin()
        _log.info(f"Submitted {len(tasks)} job{'s' * (len(tasks) > 1)} as Slurm job {ids[0]}.")

    def _run(self, launcher: Launcher, tasks: list[int]) -> None:
        self._begin()
        try:
            self._multirun(launcher, tasks)
        except UsageError:
            raise
        except Exception as error:  # a job was killed, and the others may still be running
            self._launch.failure = describe(error)

    def _begin(self) -> None:
        self._begun = True
        if self._is_new:
            self.run.mark_latest()

    def _multirun(self, launcher: Launcher, tasks: list[int]) -> None:
        """Hydra sweeps over the tasks' numbers. Their configs are the stored ones, so `resume` is alike."""
        function = functools.partial(
            job.run_task, str(self.run.folder), self._launch.name, launcher.kind == "slurm"
        )
        folder = self.run.folder / store.LAUNCHED
        overrides = [*launcher.overrides, f"+task={','.join(map(str, tasks))}", f"out={quoted(str(folder))}"]
        with store.writing(folder):
            self._composer.hydra.multirun(CONFIG_NAME, function, overrides)

    def _wait(self, progress: Progress) -> None:
        begun = time.monotonic()
        while True:
            try:
                alive = self._on_slurm()
            except slurm.NoAnswer as error:
                self._warn(f"{error}; still waiting")
            else:
                if not alive and not self._elsewhere():
                    return
                for state in filter(lambda state: state.stuck, alive.values()):
                    self._warn(f"Slurm holds jobs back for the reason {state.reason}; Ctrl-C cancels them")
                counts, total = (
                    Counter(state.name.lower() for state in alive.values()),
                    len(self._launch.slurm_ids),
                )
                progress(total - len(alive), total, ", ".join(f"{n} {name}" for name, n in counts.items()))
            time.sleep(min(max(PAUSE_SHARE * (time.monotonic() - begun), LEAST_PAUSE_S), MOST_PAUSE_S))

    def _cancel(self) -> None:
        with contextlib.suppress(OSError):
            job.stop_file(self.run, self._launch.name).touch()
        if self._queued:
            slurm.cancel(self._queued)
        deadline = time.monotonic() + PATIENCE_S
        with contextlib.suppress(UsageError):  # rows that are not gathered are read where they lie
            while (busy := self._on_slurm() or self._elsewhere()) and time.monotonic() < deadline:
                time.sleep(LEAST_PAUSE_S)
            self._settle(ended=not busy)

    def _settle(self, ended: bool = True) -> None:
        self.run.amend(**attempts.machines(attempts.records(attempts.of_run(self.run))))
        if ended:
            self.run.amend(slurm_jobs=[])
            attempts.gather(self.run)

    def _on_slurm(self) -> dict[str, slurm.State]:
        states = slurm.states(self._queued)
        self._launch.states |= states
        return {name: state for name, state in states.items() if not state.ended}

    def _elsewhere(self) -> bool:
        """Jobs that are not Slurm's hold a lock while they run."""
        return any(attempt.is_locked() for attempt in attempts.of_run(self.run))

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(message)
