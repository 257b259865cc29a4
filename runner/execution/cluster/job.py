"""What a launched job does, on whichever machine it lands."""

import contextlib
import itertools
import logging
import os
import time
from pathlib import Path

from omegaconf import DictConfig

from runner.config import cases, secrets
from runner.config.catalog import Catalog
from runner.core.errors import UsageError, describe
from runner.execution import preflight, sweep, tuning
from runner.execution.cluster import attempts
from runner.execution.cluster.attempts import Attempt, Record
from runner.execution.cluster.locks import WHOLE_MACHINE, DeviceLocks
from runner.execution.kernel_code import KernelCode
from runner.execution.project import Project
from runner.execution.supervisor import Supervisor
from runner.results import store
from runner.results.store import Run
from runner.system import cpu, interrupts, machine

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
        logging.getLogger(__name__).exception("the job failed")
        ending = {"stopped": f"was stopped by {describe(error)}"}
    finally:
        job.end(ending)
        attempt.unlock()


class _Job:
    def __init__(self, run: Run, attempt: Attempt, task: int, launch: str) -> None:
        record, earlier = run.record(), attempts.of_run(run, task)
        self._attempt, self._stop_file, self._looked = attempt, stop_file(run, launch), -LOOK_S
        self._config = attempts.job_of(record, task, attempts.records(earlier), _cores())
        stored = itertools.chain(run.own_rows(), *(one.own_rows() for one in earlier))
        project, self._code = Project.of_run(record), KernelCode(run, record)
        supervisor = Supervisor(project, attempt.folder / store.LOG, self._tick)
        kind = tuning.session_kind(bool(self._config.get("budget")))
        self._session = kind(supervisor, project, sweep.observers(run, self._code), attempt, stored)
        # A job that waits has no worker, and so holds no memory and no GPU context.
        self._locks = DeviceLocks(run.folder / store.LAUNCHED, supervisor.stop, self._tick)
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
        planned = cases.of_job(secrets.revealed(self._config), Catalog(session.project.config_dirs))
        # joblib lowers this in its processes, which would leave Numba fewer threads than its rivals.
        os.environ["NUMBA_NUM_THREADS"] = str(self._config["threads"])

        self._locks.take(WHOLE_MACHINE if any(case.device.kind == "cpu" for case in planned) else _STARTING)
        preflight.check_modules(planned, session.project)
        found = preflight.find_devices(planned, session.executor)
        session.hardware = preflight.present(found)
        absent = preflight.absent(found, {self._config["device"]["name"]})
        self._attempt.amend(machine=machine.describe(session.hardware), absent=absent)
        planned = list(session.missing(planned))
        self._code.check(self._code.manual, planned, session.executor)
        preflight.check_loading(planned, session.project, session.executor)
        for case in planned:
            self._locks.take(found[case.device.name].units)
            self._tick()
            session.measure(case)

    def end(self, ending: Record) -> None:
        self._session.executor.stop()
        self._locks.release()
        with contextlib.suppress(UsageError):  # the command sees from the rows that something is missing
            self._attempt.amend(kernels=sorted(self._session.marks.get("kernels", ())), **ending)

    def _tick(self) -> None:
        if time.monotonic() > self._looked + LOOK_S:
            self._looked = time.monotonic()
            if self._stop_file.exists():
                raise _CalledOff


def _cores() -> int:
    """Slurm binds a job to its cores only where it is set up to."""
    given = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(cpu.available_cores(), int(given)) if given.isdecimal() else cpu.available_cores()
