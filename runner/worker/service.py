"""Answers a session's requests, in a worker process or in a Python caller's own."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from runner.core.case import DeviceSpec
from runner.core.outcome import Failure, Mark
from runner.worker.ceilings import Ceilings
from runner.worker.impls.lookup import find
from runner.worker.timers.base import Timer

# A class of observers, and what it is made from after the worker.
ObserverSpec = tuple[Any, ...]
Listener = Callable[[Failure | Mark], None]


class Worker:
    """Holds what outlives a case. A request is a function whose first argument is this."""

    send: Listener  # that of the request in hand

    def __init__(
        self,
        observers: Sequence[ObserverSpec],
        ceilings: Ceilings,
        own_process: bool = False,
    ) -> None:
        """`observers` watch every case. In a process that is not its own, Ctrl-C ends the request."""
        self.observers, self.ceilings, self.own_process = observers, ceilings, own_process
        self.caught: tuple[type[BaseException], ...] = (
            (BaseException,) if own_process else (Exception, SystemExit)
        )
        self._kept: dict[Hashable, Any] = {}

    def ask(self, function: str, *args: Any, listen: Listener = lambda event: None) -> Any:
        self.send = listen
        return find(function)(self, *args)

    def start(self) -> None:
        pass

    def stop(self) -> None:
        self._kept.clear()

    def make(self, spec: ObserverSpec) -> Any:
        return find(spec[0])(self, *spec[1:])

    def keep(self, path: str, *args: Hashable) -> Any:
        """The one instance of that class with those arguments."""
        if (path, args) not in self._kept:
            self._kept[path, args] = find(path)(*args)
        return self._kept[path, args]

    def timer(self, spec: DeviceSpec) -> Timer:
        assert spec.backend
        assert spec.timer
        timer: Timer = self.keep(spec.timer, self.keep(spec.backend, spec.name))
        return timer
