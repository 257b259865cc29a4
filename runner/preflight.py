"""What must hold before anything is measured: the devices exist, and what the YAML names can be loaded."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import pkgutil
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from runner.config import inputs
from runner.errors import UsageError, suggest
from runner.protocol import FindDevice, Hardware, TryFile, TryImport
from runner.spec import CaseSpec, Impl
from runner.supervisor import Supervisor, WorkerLost


def unmet_need(case: CaseSpec, impl: Impl, folders: tuple[Path, ...]) -> str | None:
    """Why `impl` must be skipped in this case, if it must."""
    needs = impl.needs
    if needs.devices and case.device.kind not in needs.devices:
        return f"it needs the device {' or '.join(needs.devices)}"
    if case.device.opt_in and not needs.devices:
        return f"it would run on the host: its `needs.devices` does not name {case.device.kind}"
    if needs.dtypes and case.dtype.name not in needs.dtypes:
        return f"it needs the dtype {' or '.join(needs.dtypes)}"
    if lacking := [
        package for package in needs.packages if not _is_installed(package.partition(".")[0], folders)
    ]:
        return f"{', '.join(lacking)} is not installed: {needs.install or 'pip install ' + ' '.join(lacking)}"
    return None


def check_modules(cases: Sequence[CaseSpec], folders: tuple[Path, ...]) -> None:
    """Finds a misspelt module without waiting for a worker."""
    for path, file in _paths(cases, folders).items():
        if not _is_installed(module := path.partition(".")[0], folders):
            nearby = [found.name for found in pkgutil.iter_modules(map(str, folders))]
            hint = suggest(module, [*nearby, "torch", "ops"])
            raise UsageError(
                f"{file}: cannot import {path}: there is no module '{module}'{hint * ('mean' in hint)}"
            )


def find_devices(cases: Sequence[CaseSpec], supervisor: Supervisor) -> dict[str, Hardware]:
    devices = {case.device.name: case.device for case in cases}
    try:
        return {name: supervisor.ask(FindDevice(device)) for name, device in devices.items()}
    except WorkerLost as lost:
        raise UsageError(f"the worker cannot start: {supervisor.last_words() or lost}") from None


def present(found: dict[str, Hardware]) -> dict[str, str]:
    return {device: one.name for device, one in found.items() if one.name}


def absent(found: dict[str, Hardware], named: Collection[str]) -> dict[str, str]:
    """Why each device is missing. `auto` is silent on other makers' GPUs, which are not `named`."""
    return {
        device: f"device={device}: {one.absent}"
        for device, one in found.items()
        if one.absent and (device in named or not one.other_build or not present(found))
    }


def check_loading(cases: Sequence[CaseSpec], folders: tuple[Path, ...], supervisor: Supervisor) -> None:
    requests: list[tuple[object, str]] = [
        (TryImport(path), file) for path, file in _paths(cases, folders).items()
    ]
    for case in _one_of_each_kind(cases):
        requests += [(TryFile(entry), case.file) for entry in inputs.tensors(case.inputs) if "file" in entry]
    for request, file in requests:
        # A module that crashes on import does so again when it is measured, and then costs only its own rows.
        with contextlib.suppress(WorkerLost):
            if problem := supervisor.ask(request):
                raise UsageError(f"{file}: {problem}")


def _one_of_each_kind(cases: Sequence[CaseSpec]) -> Iterator[CaseSpec]:
    return iter({(id(case.impls), case.dtype.name, case.device.name): case for case in cases}.values())


def _paths(cases: Sequence[CaseSpec], folders: tuple[Path, ...]) -> dict[str, str]:
    """Each dotted path that will be needed, with the file that names it."""
    paths: dict[str, str] = {}
    for case in _one_of_each_kind(cases):
        for impl in case.impls:
            if not unmet_need(case, impl, folders):
                named = [*impl.paths, case.inputs] if isinstance(case.inputs, str) else impl.paths
                paths |= dict.fromkeys(named, case.file)
    return paths


@functools.cache
def _is_installed(module: str, folders: tuple[Path, ...]) -> bool:
    in_folders = importlib.machinery.PathFinder.find_spec(module, [str(folder) for folder in folders])
    return bool(in_folders or module in sys.modules or importlib.util.find_spec(module))
