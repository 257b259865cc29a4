"""Keeps what an impl does to the process to that impl: its rivals and later cases never see it."""

import contextlib
import threading
from collections.abc import Iterator

from runner.core.outcome import StepKind
from runner.worker import switches
from runner.worker.checking.closeness import Mismatch
from runner.worker.measurement import Measurement, Observer, Step
from runner.worker.side_effects import ProcessState, SideEffects


class Isolation(Observer):
    """What an impl does outside its timed turns holds for all its later calls."""

    def __init__(self) -> None:
        self._usual: ProcessState | None = None
        self._own: dict[int, SideEffects] = {}
        self._is_clean = True

    @contextlib.contextmanager
    def around_case(self, m: Measurement) -> Iterator[None]:
        self._trials, self._thread_counts = m.trials, switches.threads(m.op_case.threads)
        with switches.changed(m.case.switches | self._thread_counts):
            self._usual = ProcessState()
            try:
                yield
            finally:
                self._usual.restore()
                self._usual = None

    def begin_step(self, step: Step) -> None:
        self._is_clean = False
        if step.kind == StepKind.IMPL:
            self._threads = threading.enumerate()
            if step.index in self._own:
                self._own[step.index].apply()

    def check_step(self, step: Step) -> None:
        if step.kind != StepKind.IMPL or not self._usual:
            return
        effects = self._restore(self._usual)
        if forbidden := sorted(str(name) for name in effects.patches if name.measures):
            raise Mismatch(f"it replaced {', '.join(forbidden)}, with which impls are checked and timed")
        if step.slow:
            self._own[step.index] = effects
        if trial := self._trials.get(step.index):
            trial.threads += [one for one in threading.enumerate() if one not in self._threads]

    def end_step(self, step: Step) -> None:
        if self._usual and not self._is_clean:
            self._restore(self._usual)

    def _restore(self, usual: ProcessState) -> SideEffects:
        effects, self._is_clean = usual.restore(), True
        switches.write(self._thread_counts)  # Numba may have just been imported
        return effects
