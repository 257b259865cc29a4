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
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from runner import blame
from runner.protocol import Beacon, CodeFiles, Failure, Finished, Replaced, Step
from runner.spec import CaseSpec

POLL_S = 0.1
# For starting the worker and importing a user's module.
START_S = 300.0
# Of what one case prints; an impl may print at each of a million calls.
MOST_LOG_BYTES = 64 * 1024
# A scheduler signals a job's processes one by one. If the worker was first, the parent's turn comes soon.
_FROM_OUTSIDE = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
OWN_SIGNAL_S = 2.0
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import runner.worker.main as m; m.main()"


class WorkerLost(Exception):
    def __init__(self, step: Step, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.step, self.failure = step, failure


class Supervisor:
    """One worker at a time, started when it is needed. What it prints goes to `log`."""

    def __init__(
        self, import_folders: Sequence[Path], log: Path, tick: Callable[[], None] = lambda: None
    ) -> None:
        """`tick` is called while an answer is awaited, and may raise to give up."""
        self._folders, self._log, self._tick = [str(folder) for folder in import_folders], log, tick
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Has a worker on its way, without waiting for it."""
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._spawn()

    def ask(self, request: object) -> Any:
        self._send(request)
        return self._receive()

    def measure(
        self, case: CaseSpec, skipped: list[Failure], code: CodeFiles
    ) -> tuple[list[Failure], Finished, set[Replaced]]:
        """Gives an answer for every impl. After a lost worker, the impls that remain start again together."""
        failed, finished, replaced = list(skipped), Finished(), set()
        logged = self._log.stat().st_size if self._log.exists() else 0
        pending = sorted({*range(len(case.impls))} - {one.index for one in skipped})
        while pending:
            try:
                self._send((case, pending, code))
                while isinstance(answer := self._receive(), Failure | Replaced):
                    if isinstance(answer, Replaced):
                        replaced.add(answer)
                    else:
                        failed.append(answer)
                        pending.remove(answer.index)
                finished = answer
                if finished.broken:
                    self.stop()
            except WorkerLost as lost:
                failed += blame.failures(case, pending, lost.step, lost.failure)
            answered = {one.index for one in failed} | {one.index for one in finished.timed}
            pending = [index for index in pending if index not in answered]
        with contextlib.suppress(OSError):
            if self._log.stat().st_size > logged + MOST_LOG_BYTES:
                os.truncate(self._log, logged + MOST_LOG_BYTES)
        return failed, finished, replaced

    def last_words(self) -> str:
        """The last line that a worker printed."""
        return "".join(self._log.read_text(errors="replace").strip().splitlines()[-1:])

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
        with theirs, tempfile.TemporaryFile() as shared, self._log.open("ab") as log:
            shared.truncate(Beacon.SIZE)
            self._beacon = Beacon(shared.fileno())
            descriptors = (theirs.fileno(), shared.fileno())
            # The worker finds modules where this process does, and then in the user's folders.
            search_path = [os.path.abspath(entry) for entry in sys.path] + self._folders
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-c",
                    _START,
                    json.dumps(search_path),
                    *map(str, (*descriptors, os.getpid())),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self._connection = Connection(ours.detach())
        self._oom_kills = _oom_kills()

    def _send(self, request: object) -> None:
        self.start()
        self._beacon.begin(Step.HARNESS, 0, START_S)
        with contextlib.suppress(OSError):  # a dead worker is found when its answer is read
            self._connection.send(request)

    def _receive(self) -> Any:
        assert self._process
        with contextlib.suppress(EOFError, OSError):
            while not self._connection.poll(POLL_S):
                if self._process.poll() is not None:  # a child of the worker may hold the channel open
                    raise EOFError
                self._tick()
                if self._beacon.overdue():
                    allowed_s = self._beacon.current()[2]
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
        raise self._lose("crash", f"the worker {ended}; see {self._log.name} in the run's folder")

    def _lose(self, status: str, reason: str) -> WorkerLost:
        step, index, _ = self._beacon.current()
        self.stop()
        return WorkerLost(step, Failure(index, status, reason))


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
