"""What the phases of one case share, and the steps in which they run other people's code."""

import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from runner.core import blame
from runner.core.case import Call, Case, Function, Impl
from runner.core.errors import describe
from runner.core.outcome import Failure, Finished, Mark, StepKind, Timed
from runner.worker.arguments import Arguments
from runner.worker.checking.closeness import Mismatch
from runner.worker.checking.reference import Reference
from runner.worker.impls.binding import Backward
from runner.worker.impls.captured import Captured
from runner.worker.impls.lookup import find
from runner.worker.op_case import OpCase
from runner.worker.service import Worker
from runner.worker.timers.base import TimedCall

SHORTEST_SECRET = 4  # a shorter text would be found in any message
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "bad_alloc")


class WorkerSpent(Exception):
    """The process can measure no more, as after an illegal access on CUDA."""


@dataclass(frozen=True)
class Step:
    kind: StepKind
    index: int = 0  # of the impl that it is for
    slow: bool = False  # it may compile or warm up, or is a reference


@dataclass
class Trial:
    """An impl that has not failed."""

    index: int
    impl: Impl
    timed: Timed
    call: TimedCall | None = None  # once it is bound to the arguments
    is_telling: bool = False  # whether any check could have told it from a wrong one
    is_lazy: bool = False  # whether it returns a tensor that may do work when it is read
    right_results: set[int] = field(default_factory=set)  # their fingerprints, on the declared inputs
    exposed_calls: int = 0  # how many were checked that could not have found a right result in memory
    threads: list[threading.Thread] = field(default_factory=list)  # those that it has started

    @property
    def bound(self) -> TimedCall:
        assert self.call
        return self.call


class Observer:
    """Watches a case. It is made anew for each."""

    def around_case(self, m: "Measurement") -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def begin_step(self, step: Step) -> None: ...

    def check_step(self, step: Step) -> None:
        """Runs unless the step has raised, and may raise in its place."""

    def end_step(self, step: Step) -> None: ...

    def on_right_result(self, m: "Measurement", trial: Trial, result: Any) -> None: ...

    def on_finish(self, m: "Measurement") -> None:
        """The impls that remain have been timed and have passed every check."""


class Measurement:
    def __init__(self, worker: Worker, case: Case, pending: list[int], observers: Sequence[Observer]) -> None:
        self.case, self.observers, self.worker = case, observers, worker
        self.timer = worker.timer(case.device)
        self.device = self.timer.device
        self.op_case = OpCase.of(case, self.device.torch_device, self.device.queue)
        self.trials = {index: Trial(index, case.impls[index], Timed(index)) for index in pending}
        self.arguments, self.captured = Arguments(()), Captured()
        self.inputs_varied = False  # whether any check had other values than the first
        self.caches_would_show = False  # whether impls were timed on other values too
        self._references: dict[int, Reference] = {}  # by the id of the `Call`
        self.finished = Finished()

    def each(self) -> Iterator[Trial]:
        """Those that fail meanwhile are left out."""
        return (trial for trial in list(self.trials.values()) if trial.index in self.trials)

    def note(self, *notes: str) -> None:
        for trial in self.each():
            trial.timed.notes += [note for note in notes if note not in trial.timed.notes]

    def ask(self, function: Function | float, impl: Impl) -> Any:
        """Calls one of the op's functions of the case. A number stands for itself."""
        if isinstance(function, int | float):
            return function
        return find(function)(dataclasses.replace(self.op_case, params=self.op_case.fill(impl.call.params)))

    def reference_of(self, trial: Trial) -> Reference:
        if id(call := trial.impl.reference) not in self._references:
            # A problem's author never promised that it runs in float64.
            may_fall_back = call.may_fall_back or bool(self.case.problem)
            self._references[id(call)] = Reference(call, self.backward_of(call), self.device, may_fall_back)
        return self._references[id(call)]

    def backward_of(self, call: Call) -> Backward | None:
        return (
            Backward(self.captured.parameters(call), self.case.backward == "only")
            if self.case.backward
            else None
        )

    def may_change(self, trial: Trial) -> tuple[int, ...]:
        """The positions of the arguments that the impl may write."""
        return (*trial.impl.inplace, *self.reference_of(trial).stateful)

    def restore(self) -> None:
        self.arguments.restore(range(len(self.arguments.values)))
        self.captured.restore()

    def release(self) -> None:
        """Lets go of the case's memory."""
        self.arguments, self.captured, self._references = Arguments(()), Captured(), {}
        for trial in self.each():
            trial.call = None

    def fail(self, *failures: Failure | Mark) -> None:
        for failure in failures:
            if isinstance(failure, Failure):
                del self.trials[failure.index]
                failure = dataclasses.replace(
                    failure,
                    reason=self._redacted(failure.reason),
                    traceback=self._redacted(failure.traceback),
                )
            self.worker.send(failure)

    def _redacted(self, text: str) -> str:
        for secret in sorted(self.case.secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) >= SHORTEST_SECRET else text
        return text

    @contextlib.contextmanager
    def step(self, kind: StepKind, index: int = 0, slow: bool = False, when: str = "") -> Iterator[None]:
        """Tells the observers what is running, and turns whatever it raises into the rows that it costs."""
        step = Step(kind, index, slow)
        for observer in self.observers:
            observer.begin_step(step)
        try:
            yield
            for observer in self.observers:
                observer.check_step(step)
        except WorkerSpent:
            raise
        except self.worker.caught as error:
            status, reason = _diagnose(error)
            failure = Failure(index, status, when + reason, traceback.format_exc() * (status != "wrong"))
            self.fail(*blame.failures(self.case, self.trials, kind, failure))
            try:
                self.device.synchronize()
            except Exception:
                raise WorkerSpent from None
        finally:
            for observer in reversed(self.observers):
                observer.end_step(step)


def _diagnose(error: BaseException) -> tuple[str, str]:
    if isinstance(error, Mismatch):
        return "wrong", str(error)
    if isinstance(error, SystemExit):
        return "error", f"it called sys.exit({error.code!r})"
    message = describe(error)
    lacks_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return "oom" if lacks_memory or any(sign in message for sign in _OUT_OF_MEMORY) else "error", message
