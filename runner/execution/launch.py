"""Readies a command's sweep, or the rest of a stored one, for this machine or for a launcher."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from runner.config import cases, plan, secrets
from runner.config.catalog import Catalog
from runner.config.command import Command, quoted
from runner.config.compose import Composer
from runner.core.errors import UsageError
from runner.execution import kernel_code, preflight, sweep
from runner.execution.cluster import attempts, launchers
from runner.execution.cluster.dispatch import Dispatch
from runner.execution.kernel_code import KernelCode
from runner.execution.project import Project
from runner.execution.supervisor import Supervisor
from runner.execution.sweep import LocalSweep, Sweep
from runner.results import store
from runner.results.store import Run
from runner.system import machine


def start(
    command: Command, composer: Composer, argv: list[str], meanwhile: Callable[[], None] = lambda: None
) -> tuple[Run, Sweep]:
    """A mistake leaves no run behind. `meanwhile` is called while the worker loads torch."""
    chosen, project = launchers.of_command(command, composer), Project.here(composer.catalog.folders)
    if not chosen:
        local = start_here(command, composer, argv, project, meanwhile)
        local.run.mark_latest()
        return local.run, local

    planned = plan.plan_command(command, composer)
    record, edited = _new_record(command, planned, argv, project)
    with Run.beginning(command.out) as run:
        if (run.folder / store.LAUNCHED).exists():
            raise UsageError(f"{run.name} already holds a folder {store.LAUNCHED}; choose another `out`")
        KernelCode(run, record).keep_copies(edited)
        # Devices and cores are for each job to find.
        typed = ["threads" in part.axes for part in command.parts for _ in part.jobs()]
        jobs = [
            job if kept else job | {"threads": None} for job, kept in zip(record["jobs"], typed, strict=True)
        ]
        record |= {"jobs": jobs, "launchers": list(map(dataclasses.asdict, chosen))}
        run.save_record(record | attempts.machines([]) | {"git_commit": machine.git_commit()})
        return run, Dispatch(run, composer, is_new=True)


def start_here(
    command: Command,
    composer: Composer,
    argv: list[str],
    project: Project,
    meanwhile: Callable[[], None] = lambda: None,
    is_brief: bool = False,
) -> LocalSweep:
    """With `is_brief`, the default timing gives way to the one for many repeats."""
    if launchers.of_command(command, composer):
        raise UsageError("this command measures on this machine, so leave out the launcher")
    if is_brief:
        brief = {"timing": [quoted("brief")]}
        parts = [dataclasses.replace(part, axes=brief | part.axes) for part in command.parts]
        command = dataclasses.replace(command, parts=parts)
    planned = plan.plan_command(command, composer)
    record, edited = _new_record(command, planned, argv, project)
    with Run.beginning(command.out) as run:
        local = LocalSweep(planned.cases, record, Supervisor(project, run.folder / store.LOG), project, run)
        local.begin({job["device"]["name"] for job in planned.jobs}, edited, meanwhile)
        return local


def _new_record(
    command: Command, planned: plan.SweepPlan, argv: list[str], project: Project
) -> tuple[sweep.Record, tuple[Path, ...]]:
    """With the files of edited code."""
    if not planned.cases:
        raise UsageError(
            "there is nothing to measure: no variant that was chosen has an impl that was chosen"
        )
    preflight.check_modules(planned.cases, project)
    edited = kernel_code.sources(command.manual_code)
    record = {"command": argv} | sweep.new_record(planned.cases, project, command.repeats)
    jobs = list(map(secrets.hidden, planned.jobs))
    return record | kernel_code.entries(command.dump_code, edited) | {"jobs": jobs}, edited


def resume(folder: str) -> tuple[Run, Sweep]:
    """Measures from the stored configs, so later edits to the YAML do not change the run."""
    run = Run.open(folder)
    record = run.record()
    if "jobs" not in record:
        raise UsageError(
            f"{folder} was made by a Python call, whose functions it does not hold; call it again"
        )
    if record.get("command", [])[:1] == ["gate"]:
        raise UsageError(f"{folder} was made by `gate`, which decides as it measures; run that again")
    run.lock()
    catalog, project = Catalog(record["config_dirs"]), Project.of_run(record)
    planned = [case for job in record["jobs"] for case in cases.of_job(secrets.revealed(job), catalog)]
    sweep.check_versions(record, planned)
    for one in (record, *attempts.records(attempts.of_run(run))):
        sweep.check_sources(one)
    if record.get("launchers"):
        return run, Dispatch(run, Composer(catalog), is_new=False)
    local = LocalSweep(planned, record, Supervisor(project, run.folder / store.LOG), project, run)
    local.resume()
    run.mend_last_line()
    return run, local
