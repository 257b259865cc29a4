"""Answers a session's requests, in a worker process or in a Python caller's own."""

import contextlib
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
        self.held: contextlib.ExitStack | None = None  # a case that stays open between requests

    def ask(self, function: str, *args: Any, listen: Listener = lambda event: None) -> Any:
        self.send = listen
        return find(function)(self, *args)

    def submit(self, function: str, *args: Any) -> Callable[[Listener], Any]:
        return lambda listen: self.ask(function, *args, listen=listen)

    def start(self) -> None:
        pass

    def stop(self) -> None:
        self.let_go()
        self._kept.clear()

    def twin(self) -> None:
        pass

    def let_go(self) -> None:
        if held := self.held:
            self.held = None
            held.close()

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
