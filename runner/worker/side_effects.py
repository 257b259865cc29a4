"""What other people's code does to the whole process: torch's switches that it sets, and its patches."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from runner.worker import patches, switches
from runner.worker.patches import Patches

_OF_MODULE = "__opsweep_side_effects__"


@dataclass(frozen=True)
class SideEffects:
    switches: dict[str, Any] = field(default_factory=dict)
    patches: Patches = field(default_factory=dict)

    def apply(self) -> None:
        switches.write(self.switches)
        patches.apply(self.patches)


class ProcessState:
    """The switches and the functions as they are now."""

    def __init__(self) -> None:
        self._switches, self._originals = switches.read(), patches.Originals()
        self._stamp = switches.stamp()

    def restore(self) -> SideEffects:
        """Returns what it has undone, but for the thread counts, which are nobody's own."""
        patched = self._originals.restore()
        if switches.stamp() == self._stamp:
            return SideEffects({}, patched)
        now = switches.read()
        switches.write(self._switches)
        self._stamp = switches.stamp()
        own = (name for name, usual in self._switches.items() if now[name] != usual)
        return SideEffects({name: now[name] for name in own if name not in switches.THREADS}, patched)


@contextlib.contextmanager
def undone() -> Iterator[None]:
    state = ProcessState()
    try:
        yield
    finally:
        state.restore()


def loaded(load: Callable[[], ModuleType]) -> ModuleType:
    """A module runs only once, so what that does to the process is kept with it, for `repeat`."""
    state = ProcessState()
    try:
        module = load()
    finally:
        effects = state.restore()
    vars(module)[_OF_MODULE] = effects
    return module


def repeat(module: ModuleType) -> ModuleType:
    if effects := vars(module).get(_OF_MODULE):
        effects.apply()
    return module
