"""A worker process: it answers its parent's requests, one at a time."""

import contextlib
import ctypes
import faulthandler
import gc
import importlib.machinery
import logging
import os
import pickle
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from runner.core.errors import UsageError, describe
from runner.core.outcome import Failure, Mark
from runner.system import allocator
from runner.system.deadline import SharedDeadline
from runner.worker.redirect import FromTree

_PR_SET_PDEATHSIG = 1


def main(channel: int, deadline: int, parent: int, own_ops: str | None, trees: list[Any] | None) -> None:
    _die_with(parent)
    os.set_inheritable(channel, False)
    faulthandler.enable()
    allocator.keep_freed_memory()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if own_ops:
        sys.meta_path.insert(0, _OwnOps(own_ops))
    if trees:
        FromTree(*trees).install()

    # These import torch, which must find the allocator already set.
    gc.disable()
    from runner.worker import measure  # noqa: F401
    from runner.worker.ceilings import Ceilings
    from runner.worker.observers.own_process import OwnProcess, Watchdog
    from runner.worker.service import Worker

    gc.freeze()
    gc.enable()
    connection = Connection(channel)
    worker = Worker(
        [(OwnProcess, Watchdog(SharedDeadline(deadline)))], Ceilings(stores=True), own_process=True
    )

    def send(event: Failure | Mark) -> None:
        if isinstance(event, Failure) and event.traceback:
            logging.getLogger(__name__).error(event.traceback)
        connection.send(event)

    with contextlib.suppress(EOFError):
        while request := connection.recv_bytes():
            try:
                connection.send(worker.ask(*_unpickled(request), listen=send))
            except UsageError as error:
                connection.send(error)


def _unpickled(request: bytes) -> Any:
    try:
        return pickle.loads(request)
    except Exception as error:
        raise UsageError(f"a worker cannot load what it was sent: {describe(error)}") from None


def _die_with(parent: int) -> None:
    """Has the system kill this process when `parent` dies, and before any other when memory runs out."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != parent:
        os._exit(1)


class _OwnOps:
    """Finds a project's `ops` before opsweep's, though its folder comes last on the import path."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.PathFinder.find_spec(name, [self._folder]) if name == "ops" else None
