"""Keeps what an impl does to torch's switches to that impl: its rivals and later cases never see it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from runner.core.outcome import StepKind
from runner.worker import switches
from runner.worker.measurement import Measurement, Observer, Step


class Switches(Observer):
    """All switches are read after a step that may set them up. Between turns, that would take too long."""

    def __init__(self) -> None:
        self._usual: dict[str, Any] = {}
        self._own: dict[int, dict[str, Any]] = {}  # where each impl's differ

    @contextlib.contextmanager
    def around_case(self, m: Measurement) -> Iterator[None]:
        with switches.changed(m.case.switches | switches.threads(m.op_case.threads)):
            self._usual = switches.read() | switches.threads(m.op_case.threads)
            try:
                yield
            finally:
                self._usual = {}

    def begin_step(self, step: Step) -> None:
        if step.kind == StepKind.IMPL:
            switches.write(self._own.get(step.index, {}))

    def end_step(self, step: Step) -> None:
        if not self._usual:
            return
        is_turn = step.kind == StepKind.IMPL and not step.slow
        if not is_turn:  # Numba may have just been imported
            switches.write({"numba_threads": self._usual["numba_threads"]})
        now = switches.read([*self._own.get(step.index, ()), *switches.OFTEN_SET] if is_turn else None)
        now.pop("numba_threads", None)
        changed = {name: value for name, value in now.items() if value != self._usual[name]}
        if step.kind == StepKind.IMPL and step.slow:
            self._own[step.index] = {name: now[name] for name in changed if name not in switches.THREADS}
        if changed:
            switches.write(self._usual)
