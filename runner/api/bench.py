"""`runner.bench`: the command's checks and timing, for functions and tensors that the caller holds."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

from runner.api import job, pickling
from runner.api.caller import CallersProcess
from runner.api.result import BenchResult
from runner.config import cases
from runner.config.catalog import Catalog
from runner.config.schema import count
from runner.core.errors import UsageError
from runner.execution import kernel_code, preflight, sweep
from runner.execution.project import Project
from runner.execution.supervisor import Supervisor
from runner.report import files
from runner.results import runs, store
from runner.results.store import Run
from runner.system import allocator
from runner.worker import switches
from runner.worker.ceilings import Ceilings
from runner.worker.service import Worker


def bench(
    impls: Mapping[str, Any],
    args: Any = None,
    *,
    isolate: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    repeats: int = 1,
    dump_code: bool = False,
    manual_code: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> BenchResult:
    """Checks each of `impls` on `args`, and times those that are right. The first is the baseline.

    An impl is any callable, or a dict of an op file's keys for one. `keys` are the op file's (`kwargs`,
    `reference`, `backward`, `inplace`, `rtol`, ...) and the command line's (`timing`, `threads`, ...).
    With `isolate=True` a worker process measures, so a crash or a hang costs one row. With `out`, the run is
    stored in that folder. docs/python.md has the rest.
    """
    catalog, project = Catalog(), Project.here()
    jobs = job.jobs(impls, args, keys, catalog)
    cases.check_names(jobs, catalog)
    theirs = {
        name: value
        for name, value in switches.read().items()
        if name not in (*switches.THREADS, *switches.HOOKS)
    }
    planned = [
        dataclasses.replace(case, switches=theirs | ({"grad": True} if case.backward else {}))
        for one in jobs
        for case in cases.of_job(one, catalog)
    ]
    preflight.check_modules(planned, project)
    edited = kernel_code.sources(None if manual_code is None else os.fspath(manual_code))
    needs_workers = count(repeats, "repeats", least=1) > 1 or dump_code or bool(edited)
    if isolate is False and needs_workers:
        raise UsageError("repeats, dump_code and manual_code need fresh workers; leave out isolate=False")
    isolate = isolate or needs_workers
    record = sweep.new_record(planned, project, repeats) | kernel_code.entries(dump_code, edited)
    record["allocator"] = allocator.POLICY if isolate else allocator.SYSTEM_POLICY

    with pickling.sendable(planned) if isolate else contextlib.nullcontext():
        with Run.beginning(os.fspath(out)) if out else contextlib.nullcontext() as run:
            log = run.folder / store.LOG if run else None
            executor = Supervisor(project, log) if isolate else Worker([(CallersProcess,)], _ceilings())
            local = sweep.LocalSweep(planned, record, executor, project, run)
            local.begin({one["device"]["name"] for one in jobs}, edited, lambda: None)
        try:
            rows = runs.merged(list(local.rows()), local.record)
        finally:
            if run:
                files.write(run, runs.read(run.folder))
                run.unlock()
    if unused := kernel_code.KernelCode(run, record).unused(rows, local.kernels):
        raise UsageError(unused)
    return BenchResult(rows, planned, local.session.tracebacks)


@functools.cache
def _ceilings() -> Ceilings:
    """They take a quarter of a second to measure, and a call writes no file."""
    return Ceilings(stores=False)
