"""What a launched job does, on whichever machine it lands."""

import contextlib
import itertools
import os
import time
import traceback
from pathlib import Path

from omegaconf import DictConfig

from runner import interrupts, kernel_code, machine, preflight
from runner.cluster import attempts
from runner.cluster.attempts import Attempt, Record
from runner.cluster.turns import WHOLE_MACHINE, Turns
from runner.config import plan
from runner.config.catalog import Catalog
from runner.errors import UsageError, describe
from runner.results import store
from runner.results.store import Run
from runner.session import Session

# Between two looks at a folder that may be on a file server.
LOOK_S = 1.0
# Held while a job that has no work for the CPU imports torch and finds its devices.
_STARTING = ("starting",)


class _CalledOff(Exception):
    """The command that launched this job was interrupted."""


def stop_file(run: Run, launch: str) -> Path:
    """Ends the jobs of one command, under launchers that have no way to cancel them too."""
    return run.folder / store.LAUNCHED / f"{launch}.stop"


def run_task(folder: str, launch: str, on_slurm: bool, config: DictConfig) -> None:
    """Hydra's task function. It records a failure, since a launcher gives up at a job that raises."""
    run = Run.open(folder)
    attempt = Attempt.claim(run, config.task)
    job = _Job(run, attempt, config.task, launch)
    ending: Record = {}
    try:
        with interrupts.on_sigterm():
            if not on_slurm:  # Slurm knows what runs, and NFS may never free the lock of a node that died
                attempt.lock(wait=True)
            job.measure()
    except UsageError as error:
        ending = {"mistake": str(error)}
    except _CalledOff:
        ending = {"stopped": "was called off"}
    except KeyboardInterrupt:
        ending = {"stopped": "was told to end"}
        raise
    except Exception as error:
        traceback.print_exc()
        ending = {"stopped": f"was stopped by {describe(error)}"}
    finally:
        job.end(ending)
        attempt.unlock()


class _Job:
    def __init__(self, run: Run, attempt: Attempt, task: int, launch: str) -> None:
        record, earlier = run.record(), attempts.of_run(run, task)
        self._attempt, self._stop_file, self._looked = attempt, stop_file(run, launch), -LOOK_S
        self._config = attempts.job_of(record, task, attempts.records(earlier), _cores())
        self._folders = record["config_dirs"]
        stored = itertools.chain(run.own_rows(), *(one.own_rows() for one in earlier))
        folders = tuple(map(Path, self._folders))
        self._session = Session(attempt, folders, kernel_code.files_of(run, record), stored, self._tick)
        # A job that waits has no worker, and so holds no memory and no GPU context.
        self._turns = Turns(run.folder / store.LAUNCHED, self._session.supervisor.stop, self._tick)
        attempt.save_record(
            {
                "task": task,
                "launch": launch,
                "machine": machine.describe({}),
                "absent": {},
                "threads": self._config["threads"],
                "cores": _cores(),
                "ceilings": {},
            }
        )

    def measure(self) -> None:
        session = self._session
        self._tick()
        cases = plan.plan_job(self._config, Catalog(self._folders))
        # joblib lowers this in its processes, which would leave Numba fewer threads than its rivals.
        os.environ["NUMBA_NUM_THREADS"] = str(self._config["threads"])

        self._turns.take(WHOLE_MACHINE if any(case.device.kind == "cpu" for case in cases) else _STARTING)
        preflight.check_modules(cases, session.folders)
        found = preflight.find_devices(cases, session.supervisor)
        session.hardware = preflight.present(found)
        absent = preflight.absent(found, {self._config["device"]["name"]})
        self._attempt.amend(machine=machine.describe(session.hardware), absent=absent)
        cases = list(session.missing(cases))
        if any(case.device.editor for case in cases):
            kernel_code.check(session.code, session.code.manual, cases, session.supervisor)
        preflight.check_loading(cases, session.folders, session.supervisor)
        for case in cases:
            self._turns.take(found[case.device.name].units)
            self._tick()
            session.measure([case])

    def end(self, ending: Record) -> None:
        self._session.supervisor.stop()
        self._turns.release()
        with contextlib.suppress(UsageError):  # the command sees from the rows that something is missing
            self._attempt.amend(kernels=sorted(self._session.kernels), **ending)

    def _tick(self) -> None:
        if time.monotonic() > self._looked + LOOK_S:
            self._looked = time.monotonic()
            if self._stop_file.exists():
                raise _CalledOff


def _cores() -> int:
    """Slurm binds a job to its cores only where it is set up to."""
    given = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(plan.available_cores(), int(given)) if given.isdecimal() else plan.available_cores()
