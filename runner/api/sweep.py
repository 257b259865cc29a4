"""Plans and measures the cases of a Python call."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from runner.api import job, pickling
from runner.api.caller import CallersProcess
from runner.config import cases
from runner.config.catalog import Catalog
from runner.config.schema import count
from runner.core.case import Case
from runner.core.errors import UsageError
from runner.core.rows import Row
from runner.execution import kernel_code, preflight, sweep
from runner.execution.project import Project
from runner.execution.session import Session
from runner.execution.supervisor import Supervisor
from runner.report import files, progress
from runner.results import runs, store
from runner.results.store import Run
from runner.system import allocator
from runner.worker import switches
from runner.worker.ceilings import Ceilings
from runner.worker.service import Worker

Folder = str | os.PathLike[str] | None


class Swept(NamedTuple):
    rows: list[Row]
    cases: list[Case]
    session: Session


def run(
    impls: Mapping[str, Any],
    args: Any,
    keys: dict[str, Any],
    isolate: bool | None,
    out: Folder,
    repeats: int,
    dump_code: bool,
    manual_code: Folder,
    origin: str,
) -> Swept:
    """`origin` stands for the op's file in messages."""
    catalog, project = Catalog(), Project.here()
    jobs = job.jobs(impls, args, keys, catalog, origin)
    cases.check_names(jobs, catalog)
    theirs = {
        name: value
        for name, value in switches.read().items()
        if name not in (*switches.THREADS, *switches.HOOKS)
    }
    planned = [
        dataclasses.replace(case, switches=theirs | case.switches | ({"grad": True} if case.backward else {}))
        for one in jobs
        for case in cases.of_job(one, catalog)
    ]
    preflight.check_modules(planned, project)
    edited = kernel_code.sources(None if manual_code is None else os.fspath(manual_code))
    needs_workers = count(repeats, "repeats", least=1) > 1 or dump_code or bool(edited)
    if isolate is False and needs_workers:
        raise UsageError("repeats, dump_code and manual_code need fresh workers; leave out isolate=False")
    is_tuning = "budget" in keys
    isolate = isolate or needs_workers or (isolate is None and is_tuning and _can_be_sent(planned))
    record = sweep.new_record(planned, project, repeats) | kernel_code.entries(dump_code, edited)
    record["allocator"] = allocator.POLICY if isolate else allocator.SYSTEM_POLICY

    with pickling.sendable(planned) if isolate else contextlib.nullcontext():
        with Run.beginning(os.fspath(out)) if out else contextlib.nullcontext() as stored:
            log = stored.folder / store.LOG if stored else None
            executor = Supervisor(project, log) if isolate else Worker([(CallersProcess,)], _ceilings())
            local = sweep.LocalSweep(planned, record, executor, project, stored)
            local.begin({one["device"]["name"] for one in jobs}, edited, lambda: None)
        try:
            with progress.bar(is_wanted=is_tuning and isolate) as show:
                rows = runs.merged(list(local.rows(show)), local.record)
        finally:
            if stored:
                files.write(stored, runs.read(stored.folder))
                stored.unlock()
    if unused := kernel_code.KernelCode(stored, record).unused(rows, local.kernels):
        raise UsageError(unused)
    return Swept(rows, planned, local.session)


def _can_be_sent(planned: list[Case]) -> bool:
    try:
        with pickling.sendable(planned):
            return True
    except UsageError as error:
        logging.getLogger(__name__).warning(
            f"{error}. As a fallback it is tuned in this process, where a crash or a hang ends the search"
        )
        return False


@functools.cache
def _ceilings() -> Ceilings:
    """They take a quarter of a second to measure, and a call writes no file."""
    return Ceilings(stores=False)
