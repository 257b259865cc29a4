"""Runs a command's jobs through Hydra's multirun and its launcher."""

import contextlib
import os
import sys
from collections.abc import Iterator

import hydra
from omegaconf import DictConfig

from runner import kernel_code, preflight
from runner.config import plan
from runner.config.catalog import Catalog
from runner.config.command import Command, quoted
from runner.errors import UsageError
from runner.results.store import Run
from runner.session import Session

# Jobs in the command's own process share its session, and so its worker.
_local: dict[int, tuple[Session, Catalog]] = {}


class _Abort(BaseException):
    """Hydra catches a job's `Exception` and goes on to the next job."""


def multirun(command: Command, session: Session, catalog: Catalog) -> None:
    _local[os.getpid()] = session, catalog
    out = quoted(str(session.run.folder).replace("${", r"\${"))
    try:
        for repeat in range(command.repeats):
            for one in command.multiruns:
                hydra_main(["--multirun", *one.overrides(), f"out={out}", f"repeat={repeat}"])
    except _Abort as abort:
        raise UsageError(*abort.args) from None
    except OSError as error:  # Hydra writes multirun.yaml
        raise UsageError(
            f"cannot write {error.filename or session.run.folder}: {error.strerror or error}"
        ) from None
    finally:
        _local.clear()


def describe(command: Command, catalog: Catalog, flags: list[str]) -> None:
    """Lets Hydra answer a flag such as `--cfg job`, once for each job."""
    for job in (job for one in command.multiruns for job in one.jobs()):
        if job:
            plan.compose(job, catalog)  # for its short error messages
        hydra_main([*flags, *job])


def hydra_main(argv: list[str]) -> None:
    with _arguments(argv):
        hydra.main(config_path=None, config_name="config", version_base="1.3")(run_job)()


def run_job(config: DictConfig) -> None:
    job = plan.resolved(config)
    if os.getpid() not in _local:
        return _run_elsewhere(job)
    session, catalog = _local[os.getpid()]
    try:
        return session.measure(plan.plan_job(job, catalog))
    except UsageError as error:
        raise _Abort(*error.args) from None


def _run_elsewhere(job: plan.Config) -> None:
    """A launcher has sent the job to another process, which adds to the same run with a worker of its own."""
    run = Run.open(job["out"])
    record = run.record()
    catalog = Catalog(record["config_dirs"])
    session = Session(run, catalog.folders, kernel_code.files_of(run, record))
    cases = plan.plan_job(job, catalog)
    try:
        found = preflight.find_devices(cases, session.supervisor)
        session.hardware = {device: one.name for device, one in found.items() if one.name}
        session.measure(cases)
    finally:
        session.supervisor.stop()


@contextlib.contextmanager
def _arguments(argv: list[str]) -> Iterator[None]:
    """`hydra.main` reads `sys.argv`, and turns errors into an exit unless asked for them in full."""
    saved, full_errors = sys.argv, os.environ.get("HYDRA_FULL_ERROR", "0")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [saved[0], *argv], "1"
    try:
        yield
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = saved, full_errors
