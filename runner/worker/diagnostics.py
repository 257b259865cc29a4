"""Requests that measure no case: what a device, a package, a path or a file turns out to be."""

import importlib
from typing import Any

import torch

from runner.core.case import DeviceSpec, Timing
from runner.core.errors import UsageError, describe
from runner.core.outcome import Hardware
from runner.worker import inputs, side_effects, switches
from runner.worker.devices.base import OtherBuild
from runner.worker.impls.lookup import NamesNothing, find
from runner.worker.service import Worker


def find_hardware(worker: Worker, spec: DeviceSpec) -> Hardware:
    try:
        device = worker.timer(spec).device
    except UsageError as error:
        return Hardware(None, str(error), isinstance(error, OtherBuild))
    return Hardware(device.hardware, units=device.units)


def check_path(worker: Worker, path: str) -> None:
    """A module that fails on import does so again when it is measured, and then costs only its own rows."""
    try:
        with side_effects.undone():
            find(path)
    except NamesNothing:
        raise
    except worker.caught:
        pass


def check_file(worker: Worker, entry: dict[str, Any]) -> None:
    inputs.read_file(entry)


def import_problem(worker: Worker, package: str) -> str | None:
    try:
        importlib.import_module(package)
    except worker.caught as error:
        return describe(error)
    return None


def examine(worker: Worker, spec: DeviceSpec, threads: int) -> tuple[dict[str, Any], ...]:
    """The facts, the ceilings and the problems of a device that is present."""
    timer = worker.timer(spec)
    facts, ceilings, problems = timer.device.facts(), {}, {}
    dtypes = {"float": torch.float32} | ({"half": torch.float16} if timer.device.is_gpu else {})
    with switches.changed(switches.threads(threads)), timer.device.in_use(), timer.in_use(Timing()):
        fallback = timer.start_clock()
        facts["clock"] = fallback[0] if fallback else timer.clock
        try:
            ceilings = worker.ceilings.of(timer, threads, dtypes)
        except Exception as error:
            problems["ceilings"] = describe(error)
        for name, path in spec.probes.items():
            try:
                facts[name] = str(find(path)(timer.device.torch_device))
            except Exception as error:
                problems[name] = describe(error)
    return facts, ceilings, problems
