"""A sweep from its command to its table, and the rest of one that was interrupted."""

import importlib
import os
import platform
import signal
import sys
import time
from collections.abc import Callable, Sequence
from types import FrameType

from runner import kernel_code, launch, machine, preflight
from runner.config import plan
from runner.config.catalog import Catalog
from runner.config.command import Command
from runner.errors import UsageError
from runner.results.rows import NOT_FAILED
from runner.results.store import Run
from runner.session import Session, repeated
from runner.spec import CaseSpec
from runner.worker import allocator


class Interrupted(KeyboardInterrupt):
    """SIGTERM, handled as Ctrl-C is."""

    number = signal.SIGTERM


def start(command: Command, catalog: Catalog, argv: list[str]) -> int:
    planned = plan.plan_command(command, catalog)
    if not planned.cases:
        raise UsageError(
            "there is nothing to measure: no variant that was chosen has an impl that was chosen"
        )
    preflight.check_modules(planned.cases, catalog.folders)
    edited = kernel_code.sources(command.manual_code)
    code = {"dump_code": command.dump_code, "manual_code": [path.name for path in edited]}
    signal.signal(signal.SIGTERM, _interrupt)

    run = Run.create(command.out)
    session = Session(run, catalog.folders, kernel_code.files_of(run, code))
    try:
        run.lock()
        session.supervisor.start()
        importlib.import_module("runner.results.table")  # pandas loads while the worker loads torch
        _find_devices(session, planned)
        present = list(session.missing(planned.cases))
        kernel_code.check(session.code, edited, present, session.supervisor)
        preflight.check_loading(present, catalog.folders, session.supervisor)
        kernel_code.keep_copies(session.code, edited)
        run.save_record(
            {
                "command": argv,
                "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
                "git_commit": machine.git_commit(),
                "machine": {
                    "name": platform.node(),
                    "system": platform.platform(),
                    "devices": session.hardware,
                },
                "versions": _versions(planned.cases),
                "allocator": allocator.POLICY,
                "ceilings": {},
                "folder": os.getcwd(),
                "config_dirs": [str(folder) for folder in catalog.folders],
                "repeats": command.repeats,
                **code,
                "jobs": planned.jobs,
            }
        )
    except BaseException:
        session.supervisor.stop()
        run.discard()
        raise
    run.mark_latest()
    return _finish(
        session, planned.cases, command.repeats, lambda: launch.multirun(command, session, catalog)
    )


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
    signal.signal(signal.SIGTERM, _interrupt)

    session = Session(run, catalog.folders, kernel_code.files_of(run, record))
    devices = record["machine"]["devices"]
    cases = [case for case in cases if case.device.name in devices]
    try:
        found = preflight.find_devices(cases, session.supervisor)
        session.hardware = {device: one.name for device, one in found.items() if one.name}
        if differing := machine.differences(devices, session.hardware):
            raise UsageError(f"cannot resume on other hardware: {', '.join(differing)}")
        kernel_code.check(session.code, session.code.manual, cases, session.supervisor)
        preflight.check_loading(cases, catalog.folders, session.supervisor)
        run.mend_last_line()
    except BaseException:
        session.supervisor.stop()
        raise
    return _finish(
        session, cases, record["repeats"], lambda: session.measure(repeated(cases, record["repeats"]))
    )


def report(source: str) -> int:
    from runner.results import frame, table, text

    table.show(frame.read(source).rows, text.console())
    return 0


def _find_devices(session: Session, planned: plan.Plan) -> None:
    """An absent device is an error, unless the sweep has another. `auto` is silent on other makers' GPUs."""
    found = preflight.find_devices(planned.cases, session.supervisor)
    session.hardware = {device: one.name for device, one in found.items() if one.name}
    absent = {device: f"device={device}: {one.absent}" for device, one in found.items() if one.absent}
    if not session.hardware:
        raise UsageError("; ".join(absent.values()))
    named = {job["device"]["name"] for job in planned.jobs}
    for device, message in absent.items():
        if device in named or not found[device].other_build:
            _say(f"{message}; measuring on {', '.join(session.hardware)} only")


def _finish(session: Session, cases: list[CaseSpec], repeats: int, measure: Callable[[], None]) -> int:
    """Measures, and shows the rows that are on disk however that ends."""
    run, stop = session.run, None
    try:
        with session.progress(sum(1 for _ in session.missing(repeated(cases, repeats)))):
            measure()
    except (KeyboardInterrupt, UsageError) as error:
        stop = error
    finally:
        session.supervisor.stop()

    from runner.results import frame, table, text  # pandas is too slow to import before a mistake is reported

    results = frame.read(run.folder)
    try:
        frame.export(run, results)
    except UsageError as error:
        stop = stop or error
    table.show(results.rows, text.console())
    if stop:
        kept = f"{len(results.rows)} rows are stored; to go on: python -m runner resume {run.name}"
        if isinstance(stop, UsageError):
            raise UsageError(f"{stop}; {kept}")
        _say(f"Interrupted. {kept}")
        return 128 + getattr(stop, "number", signal.SIGINT)

    _say(f"Results: {run.name}")
    if session.code.dump:
        _say(kernel_code.dumped(run))
    statuses = set(results.rows["status"])
    if statuses <= {"skipped"}:
        raise UsageError("nothing was measured: every impl was skipped")
    failed = bool(statuses - set(NOT_FAILED))
    if unused := kernel_code.unused(session.code, results.rows["manual_code"], session.kernels):
        if not failed:
            raise UsageError(unused)
        _say(f"warning: {unused}")  # an impl may have failed before it came to that kernel
    return int(failed)


def _versions(cases: Sequence[CaseSpec]) -> dict[str, str]:
    return machine.versions(
        {package for case in cases for impl in case.impls for package in impl.needs.packages}
    )


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise Interrupted


def _say(message: str) -> None:
    print(message, file=sys.stderr)
