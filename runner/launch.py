"""Runs a command's jobs through Hydra's multirun and its launcher."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import hydra
from omegaconf import DictConfig

from runner.config import plan
from runner.config.catalog import Catalog
from runner.config.command import Command, quoted
from runner.errors import UsageError
from runner.session import Session

TaskFunction = Callable[[DictConfig], None]


class _Abort(BaseException):
    """Hydra catches a job's `Exception` and goes on to the next job."""


def multirun(command: Command, session: Session, catalog: Catalog) -> None:
    """Runs the jobs in this process, so that they share its session, and so its worker."""
    function = functools.partial(_run_here, session, catalog)
    try:
        for repeat in range(command.repeats):
            for one in command.multiruns:
                sweep([*one.overrides(), f"repeat={repeat}"], session.run.folder, function)
    except _Abort as abort:
        raise UsageError(*abort.args) from None


def sweep(overrides: list[str], folder: Path, function: TaskFunction) -> None:
    """Hydra and its launcher keep their files in `folder`."""
    out = quoted(str(folder).replace("${", r"\${"))
    try:
        hydra_main(["--multirun", *overrides, f"out={out}"], function)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or folder}: {error.strerror or error}") from None


def describe(command: Command, catalog: Catalog, flags: list[str]) -> None:
    """Lets Hydra answer a flag such as `--cfg job`, once for each job."""
    for job in (job for one in command.multiruns for job in one.jobs()):
        if job:
            plan.compose(job, catalog)  # for its short error messages
        hydra_main([*flags, *job])


def hydra_main(argv: list[str], function: TaskFunction = lambda config: None) -> None:
    def task(config: DictConfig) -> None:  # Hydra needs a plain function
        function(config)

    with _arguments(argv):
        hydra.main(config_path=None, config_name="config", version_base="1.3")(task)()


def _run_here(session: Session, catalog: Catalog, config: DictConfig) -> None:
    try:
        session.measure(plan.plan_job(plan.resolved(config), catalog))
    except UsageError as error:
        raise _Abort(*error.args) from None


@contextlib.contextmanager
def _arguments(argv: list[str]) -> Iterator[None]:
    """`hydra.main` reads `sys.argv`, and turns errors into an exit unless asked for them in full."""
    saved, full_errors = sys.argv, os.environ.get("HYDRA_FULL_ERROR", "0")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [saved[0], *argv], "1"
    try:
        yield
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = saved, full_errors
