"""Starts the worker process, watches it, and replaces it when it dies or hangs."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from runner.core.errors import UsageError, describe
from runner.core.outcome import Failure, Mark, StepKind
from runner.execution.project import Project
from runner.execution.protocol import Answer, WorkerLost
from runner.results import store
from runner.system.deadline import SharedDeadline

POLL_S = 0.1
# For starting the worker and importing a user's module.
START_S = 300.0
# Of what is printed for one request; an impl may print at each of a million calls.
MOST_LOG_BYTES = 64 * 1024
# A scheduler signals a job's processes one by one. If the worker was first, the parent's turn comes soon.
_FROM_OUTSIDE = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
OWN_SIGNAL_S = 2.0
_START = """
import json, sys
sys.path[:], arguments = json.loads(sys.argv.pop())
from runner.worker.main import main
main(*arguments)
"""


class Supervisor:
    """One worker at a time, started when it is needed. What it prints goes to `log`, if there is one."""

    def __init__(
        self,
        project: Project,
        log: Path | None = None,
        tick: Callable[[], None] = lambda: None,
        start_s: float = START_S,
    ) -> None:
        """`tick` is called while an answer is awaited, and may raise to give up."""
        self._project, self._tick, self._start_s = project, tick, start_s
        self._where = f"; see {log.name} in the run's folder" if log else ""
        if not log:
            self._scratch = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._log = log or Path(self._scratch.name)
        self._logged = 0  # the log's size when the request in hand was sent
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Has a worker on its way, without waiting for it."""
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._spawn()

    def ask(
        self, function: str, *args: Any, listen: Callable[[Failure | Mark], None] = lambda _: None
    ) -> Any:
        return self.submit(function, *args)(listen)

    def twin(self) -> "Supervisor":
        return Supervisor(self._project, None, self._tick)

    def submit(self, function: str, *args: Any) -> Answer:
        try:
            request = cloudpickle.dumps((function, *args))
        except Exception as error:
            raise UsageError(
                f"a function or an argument cannot be sent to a worker: {describe(error)}"
            ) from None
        self.start()
        self._logged = self._log.stat().st_size
        self._deadline.begin(StepKind.HARNESS, 0, self._start_s)
        with contextlib.suppress(OSError):  # a dead worker is found when its answer is read
            self._connection.send_bytes(request)
        return self._answer

    def _answer(self, listen: Callable[[Failure | Mark], None]) -> Any:
        try:
            while isinstance(answer := self._receive(), Failure | Mark):
                listen(answer)
        finally:
            with contextlib.suppress(OSError):
                if self._log.stat().st_size > self._logged + MOST_LOG_BYTES:
                    os.truncate(self._log, self._logged + MOST_LOG_BYTES)
        if isinstance(answer, UsageError):
            raise answer
        return answer

    def stop(self) -> None:
        """Ends the worker and whatever it started."""
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._connection.close()

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        with (
            store.writing(self._log),
            theirs,
            tempfile.TemporaryFile() as shared,
            self._log.open("ab") as log,
        ):
            shared.truncate(SharedDeadline.SIZE)
            self._deadline = SharedDeadline(shared.fileno())
            descriptors = (theirs.fileno(), shared.fileno())
            arguments = *descriptors, os.getpid(), self._project.own_ops, self._project.trees
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, json.dumps([self._project.search_path(), arguments])],
                cwd=self._project.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self._connection = Connection(ours.detach())
        self._oom_kills = _oom_kills()

    def _receive(self) -> Any:
        assert self._process
        with contextlib.suppress(EOFError, OSError):
            while not self._connection.poll(POLL_S):
                if self._process.poll() is not None:  # a child of the worker may hold the channel open
                    raise EOFError
                self._tick()
                if self._deadline.overdue():
                    allowed_s = self._deadline.current()[2]
                    raise self._lose(
                        "timeout", f"no answer in {allowed_s:g} s; timing.timeout_s sets the limit"
                    )
            return self._connection.recv()

        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        code = self._process.returncode
        if code == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            raise self._lose("oom", "the system killed the worker for lack of memory")
        if code is None:
            raise self._lose("crash", "the worker's channel was closed")
        if -code in _FROM_OUTSIDE:  # the end of a job is not the impl's failure, and must leave no row
            time.sleep(OWN_SIGNAL_S)
        ended = f"exited with status {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
        raise self._lose("crash", f"the worker {ended}{self._where}")

    def _lose(self, status: str, reason: str) -> WorkerLost:
        step, index, _ = self._deadline.current()
        self.stop()
        with self._log.open(errors="replace") as log:
            log.seek(max(self._logged, self._log.stat().st_size - MOST_LOG_BYTES))
            return WorkerLost(step, Failure(index, status, reason, log.read().strip()))


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
