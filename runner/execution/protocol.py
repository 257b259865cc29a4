"""What a session needs of whatever measures for it: a `Supervisor`, or a `Worker` in this process."""

from collections.abc import Callable
from typing import Any, Protocol

from runner.core.outcome import Failure, Mark, StepKind

# Requests are named by their paths, since importing them would import torch.
MEASURE = "runner.worker.measure.measure"
TRYOUT = "runner.worker.tryout"
DIAGNOSTICS = "runner.worker.diagnostics"
CAPTURE = "runner.worker.capture.requests"
OBSERVERS = "runner.worker.observers"

Answer = Callable[[Callable[[Failure | Mark], None]], Any]  # waits for it, and is given a listener


class WorkerLost(Exception):
    def __init__(self, step: StepKind, failure: Failure) -> None:
        """Its message is the last line that the worker printed. It names no log, which may be deleted."""
        super().__init__(failure.traceback.rpartition("\n")[2] or failure.reason.partition("; see ")[0])
        self.step, self.failure = step, failure


class Executor(Protocol):
    def ask(self, function: str, *args: Any, listen: Callable[[Failure | Mark], None] = ...) -> Any:
        """Calls `function(worker, *args)`. What the worker sends meanwhile goes to `listen`."""

    def submit(self, function: str, *args: Any) -> Answer:
        """`ask`, without waiting."""

    def twin(self) -> "Executor | None":
        """Another that works at the same time as this one, if there can be one."""

    def start(self) -> None:
        """Has a worker on its way, without waiting for it."""

    def stop(self) -> None:
        """The next request gets a fresh worker."""
