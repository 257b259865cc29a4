"""A sweep from its command to its table, and the rest of one that was interrupted."""

import dataclasses
import importlib
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from runner import interrupts, kernel_code, launch, machine, preflight
from runner.cluster import attempts, launchers, outcome
from runner.cluster.dispatch import Dispatch
from runner.cluster.launchers import Launcher
from runner.config import plan, source
from runner.config.catalog import Catalog
from runner.config.command import Command
from runner.errors import UsageError
from runner.results import store
from runner.results.rows import NOT_FAILED
from runner.results.store import Run
from runner.session import Session, repeated
from runner.spec import CaseSpec
from runner.worker import allocator


@dataclasses.dataclass(frozen=True)
class _Measured:
    kernels: Collection[str] = ()  # see `Finished.kernels`
    unfinished: str | None = None  # which launched jobs lack rows, and why


class _NeverBegan(UsageError):
    """No job was launched, so there is no table to show."""


@interrupts.on_sigterm()
def start(command: Command, catalog: Catalog, argv: list[str]) -> int:
    chosen = launchers.of_command(command, catalog)
    planned = plan.plan_command(command, catalog)
    if not planned.cases:
        raise UsageError(
            "there is nothing to measure: no variant that was chosen has an impl that was chosen"
        )
    if command.multiruns[1:] and (lost := plan.overshadowed(planned.cases)):
        _say(
            f"warning: parts of the sweep differ only in seed, timing or op.KEY for {lost.label}, so only "
            "the first is measured; to measure all, give one part a list of that key's values"
        )
    preflight.check_modules(planned.cases, catalog.folders)
    edited = kernel_code.sources(command.manual_code)
    record = {
        "command": argv,
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "git_commit": machine.git_commit(),
        "machine": machine.describe({}),
        "versions": _versions(planned.cases),
        "allocator": allocator.POLICY,
        "ceilings": {},
        "folder": os.getcwd(),
        "config_dirs": [str(folder) for folder in catalog.folders],
        "repeats": command.repeats,
        "dump_code": command.dump_code,
        "manual_code": [path.name for path in edited],
        "jobs": planned.jobs,
    }
    if chosen:
        return _start_launched(command, catalog, record | _for_launchers(command, planned, chosen), edited)

    run = Run.create(command.out)
    session = Session(run, catalog.folders, kernel_code.files_of(run, record))
    try:
        run.lock()
        session.supervisor.start()
        for name in ("frame", "table"):  # pandas and rich load while the worker loads torch
            importlib.import_module(f"runner.results.{name}")
        _find_devices(session, planned)
        present = list(session.missing(planned.cases))
        kernel_code.check(session.code, edited, present, session.supervisor)
        preflight.check_loading(present, catalog.folders, session.supervisor)
        kernel_code.keep_copies(session.code, edited)
        run.save_record(record | {"machine": machine.describe(session.hardware)})
    except BaseException:
        session.supervisor.stop()
        run.discard()
        raise
    run.mark_latest()
    cases = list(repeated(planned.cases, command.repeats))
    return _finish(run, lambda: _measure(session, cases, lambda: launch.multirun(command, session, catalog)))


@interrupts.on_sigterm()
def resume(folder: str) -> int:
    """Measures from the stored configs, so later edits to the YAML do not change the run."""
    run = Run.open(folder)
    record = run.record()
    run.lock()
    if os.path.isdir(record["folder"]):  # where the run's own code looked for modules and files
        os.chdir(record["folder"])
        sys.path.append(record["folder"])
    catalog = Catalog(record["config_dirs"])
    cases = [case for job in record["jobs"] for case in plan.plan_job(job, catalog)]
    if differing := machine.differences(record["versions"], _versions(cases)):
        raise UsageError(f"cannot resume with other library versions: {', '.join(differing)}")
    if record.get("launchers"):
        source.install(catalog)
        return _finish(run, lambda: _launch(Dispatch(run), catalog))

    session = Session(run, catalog.folders, kernel_code.files_of(run, record))
    devices = record["machine"]["devices"]
    cases = [case for case in cases if case.device.name in devices]
    try:
        session.hardware = preflight.present(preflight.find_devices(cases, session.supervisor))
        if differing := machine.differences(devices, session.hardware):
            raise UsageError(f"cannot resume on other hardware: {', '.join(differing)}")
        kernel_code.check(session.code, session.code.manual, cases, session.supervisor)
        preflight.check_loading(cases, catalog.folders, session.supervisor)
        run.mend_last_line()
    except BaseException:
        session.supervisor.stop()
        raise
    cases = list(repeated(cases, record["repeats"]))
    return _finish(run, lambda: _measure(session, cases, lambda: session.measure(cases)))


def _find_devices(session: Session, planned: plan.Plan) -> None:
    """An absent device is an error, unless the sweep has another."""
    found = preflight.find_devices(planned.cases, session.supervisor)
    session.hardware = preflight.present(found)
    absent = preflight.absent(found, {job["device"]["name"] for job in planned.jobs}).values()
    if not session.hardware:
        raise UsageError("; ".join(absent))
    for message in absent:
        _say(f"{message}; measuring on {', '.join(session.hardware)} only")


def _measure(session: Session, cases: list[CaseSpec], measure: Callable[[], None]) -> _Measured:
    try:
        with session.progress(sum(1 for _ in session.missing(cases))):
            measure()
    finally:
        session.supervisor.stop()
    return _Measured(session.kernels)


def _for_launchers(command: Command, planned: plan.Plan, chosen: list[Launcher]) -> dict[str, Any]:
    """Devices and cores are for each job to find."""
    typed = ["threads" in one.axes for one in command.multiruns for _ in one.jobs()]
    return attempts.machines([]) | {
        "jobs": [
            job if kept else job | {"threads": None} for job, kept in zip(planned.jobs, typed, strict=True)
        ],
        "launchers": [dataclasses.asdict(launcher) for launcher in chosen],
    }


def _start_launched(
    command: Command, catalog: Catalog, record: dict[str, Any], edited: Sequence[Path]
) -> int:
    run = Run.create(command.out)
    try:
        run.lock()
        if (run.folder / store.LAUNCHED).exists():
            raise UsageError(f"{run.name} already holds a folder {store.LAUNCHED}; choose another `out`")
        kernel_code.keep_copies(kernel_code.files_of(run, record), edited)
        run.save_record(record)
    except BaseException:
        run.discard()
        raise
    try:
        return _finish(run, lambda: _launch(Dispatch(run, run.mark_latest), catalog))
    except _NeverBegan:
        run.discard(launched=True)
        raise


def _launch(dispatch: Dispatch, catalog: Catalog) -> _Measured:
    """Has the launchers measure whatever the run lacks."""
    run = dispatch.run
    try:
        dispatch.check_idle()
        dispatch.launch(attempts.unfinished(run, catalog), catalog)
    except UsageError as error:
        raise error if dispatch.begun else _NeverBegan(*error.args) from None
    told = attempts.records(attempts.of_run(run))
    for warning in outcome.warnings(told):
        _say(warning)
    kernels = {name for one in told for name in one.get("kernels", ())}
    return _Measured(kernels, outcome.unfinished(dispatch, attempts.unfinished(run, catalog)))


def _finish(run: Run, measure: Callable[[], _Measured]) -> int:
    """Measures, and shows the rows that are on disk however that ends."""
    measured, stop = _Measured(), None
    try:
        measured = measure()
    except _NeverBegan:
        raise
    except (KeyboardInterrupt, UsageError) as error:
        stop = error

    from runner.results import frame, table, text  # pandas is too slow to import before a mistake is reported

    results = frame.read(run.folder)
    try:
        frame.export(run, results)
    except UsageError as error:
        stop = stop or error
    table.show(frame.records(results.rows), text.console())
    kept = f"{len(results.rows)} rows are stored; to go on: python -m runner resume {run.name}"
    if isinstance(stop, UsageError):
        raise UsageError(f"{stop}; {kept}")
    if stop:
        _say(f"Interrupted. {kept}")
        return 128 + getattr(stop, "number", signal.SIGINT)
    if measured.unfinished:
        _say(f"{measured.unfinished}\n{kept}")
        return 1

    _say(f"Results: {run.name}")
    code = kernel_code.files_of(run, results.record)
    if code.dump:
        _say(kernel_code.dumped(run))
    statuses = set(results.rows["status"])
    if statuses <= {"skipped"}:
        raise UsageError("nothing was measured: every impl was skipped")
    failed = bool(statuses - set(NOT_FAILED))
    if unused := kernel_code.unused(code, results.rows["manual_code"], measured.kernels):
        if not failed:
            raise UsageError(unused)
        _say(f"warning: {unused}")  # an impl may have failed before it came to that kernel
    return int(failed)


def _versions(cases: Sequence[CaseSpec]) -> dict[str, str]:
    return machine.versions(
        {package for case in cases for impl in case.impls for package in impl.needs.packages}
    )


def _say(message: str) -> None:
    print(message, file=sys.stderr)
