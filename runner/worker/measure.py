"""The one core: takes a case through its phases, under its observers."""

import contextlib
from collections.abc import Iterator, Sequence

from runner.core.case import Case
from runner.core.outcome import Finished, StepKind
from runner.worker import torch_private
from runner.worker.measurement import Measurement, WorkerSpent
from runner.worker.observers.counting import Counting
from runner.worker.observers.isolation import Isolation
from runner.worker.observers.nvtx import NvtxRanges
from runner.worker.observers.provenance import Provenance
from runner.worker.observers.roofline import Roofline
from runner.worker.phases import PHASES
from runner.worker.service import ObserverSpec, Worker


def measure(worker: Worker, case: Case, pending: list[int], extra: Sequence[ObserverSpec]) -> Finished:
    """Measures the impls at `pending`. Each that fails is sent at once, and the others are returned."""
    usual = NvtxRanges(), Isolation(), Counting(), Provenance(), Roofline(worker.ceilings)
    observers = [*map(worker.make, worker.observers), *usual, *map(worker.make, extra)]
    m = Measurement(worker, case, pending, observers)
    with harnessed(m), contextlib.ExitStack() as stack:
        enter(m, stack)
        for phase in (*PHASES, _finish):
            if m.trials:
                phase(m)
    m.finished.spent |= m.timer.slows_launches
    return m.finished


@contextlib.contextmanager
def harnessed(m: Measurement) -> Iterator[None]:
    """Surrounds phases. Whatever they raise costs the rows that remain."""
    try:
        with m.step(StepKind.HARNESS):
            yield
    except WorkerSpent:
        m.finished.spent = True


def enter(m: Measurement, stack: contextlib.ExitStack) -> None:
    """Sets the process up for the case, until `stack` is closed."""
    for observer in m.observers:
        stack.enter_context(observer.around_case(m))
    stack.enter_context(m.device.in_use())
    stack.callback(m.release)
    stack.enter_context(m.timer.in_use(m.case.timing))
    if any(trial.impl.call.compile is not None for trial in m.each()):
        stack.enter_context(torch_private.compiling_for_benchmarks())
    if m.case.backward == "only":
        stack.enter_context(torch_private.reusable_backward())


def _finish(m: Measurement) -> None:
    for observer in m.observers:
        observer.on_finish(m)
    m.finished.timed = [trial.timed for trial in m.each()]
