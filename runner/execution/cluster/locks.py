"""Makes the jobs of a run that share a machine take turns on its devices."""

import contextlib
import fcntl
import hashlib
import platform
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.results import store

POLL_S = 0.5
WHOLE_MACHINE: tuple[str, ...] = ()


class DeviceLocks:
    """A job holds either the whole machine, or a share of it and some of its devices.

    The locks are the kernel's, so a killed job frees them. They lie in the run's folder, since Slurm may give
    each job a /tmp of its own.
    """

    def __init__(self, folder: Path, stand_down: Callable[[], None], tick: Callable[[], None]) -> None:
        """`stand_down` is called before a wait, and `tick` throughout it."""
        self._folder, self._stand_down, self._tick = folder, stand_down, tick
        self._locks = contextlib.ExitStack()
        self._held: Sequence[str] | None = None

    def take(self, units: Sequence[str]) -> None:
        """Gives up what is held, and waits until `units` are all free."""
        if units == self._held:
            return
        self.release()
        if not self._try(units):
            self._stand_down()
            while not self._try(units):
                self._tick()
                time.sleep(POLL_S)
        self._held = units

    def release(self) -> None:
        self._locks.close()
        self._held = None

    def _try(self, units: Sequence[str]) -> bool:
        """All or nothing, so that no two jobs wait for each other."""
        try:
            self._lock("", fcntl.LOCK_SH if units else fcntl.LOCK_EX)
            for unit in sorted(set(units)):
                self._lock(unit, fcntl.LOCK_EX)
        except BlockingIOError:
            self._locks.close()
            return False
        return True

    def _lock(self, unit: str, mode: int) -> None:
        # Nodes may mount the folder under different names, but the jobs of one node agree.
        key = repr((platform.node(), str(self._folder), unit)).encode()
        name = f".opsweep-{hashlib.sha256(key).hexdigest()[:20]}.lock"
        for folder in (self._folder, Path(tempfile.gettempdir())):  # some network file systems have no locks
            with store.writing(folder / name):
                file = self._locks.enter_context((folder / name).open("a+b"))
            try:
                return fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError as error:
                refusal = error
        with store.writing(folder / name):
            raise refusal
