"""What must hold before anything is measured: the devices exist, and what the YAML names can be loaded."""

import contextlib
import pkgutil
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from runner.config import inputs
from runner.config.catalog import BUILT_IN
from runner.core.case import Case, Impl
from runner.core.errors import UsageError, suggest
from runner.core.outcome import Hardware
from runner.execution.project import Project
from runner.execution.protocol import DIAGNOSTICS, Executor, WorkerLost


def unmet_need(case: Case, impl: Impl, has_module: Callable[[str], bool]) -> str | None:
    """Why `impl` must be skipped in this case, if it must."""
    needs = impl.needs
    if needs.devices and case.device.kind not in needs.devices:
        return f"it needs the device {' or '.join(needs.devices)}"
    if case.device.opt_in and not needs.devices:
        return f"it would run on the host: its `needs.devices` does not name {case.device.kind}"
    if needs.dtypes and case.dtype.name not in needs.dtypes:
        return f"it needs the dtype {' or '.join(needs.dtypes)}"
    if impl.space.where and not impl.is_tuned and impl.call.params == {}:
        return "no config of its `params` meets `where`"
    if lacking := [package for package in needs.packages if not has_module(package)]:
        return f"{', '.join(lacking)} is not installed: {needs.install or 'pip install ' + ' '.join(lacking)}"
    return None


def check_modules(cases: Sequence[Case], project: Project) -> None:
    """Finds a misspelt module without waiting for a worker."""
    for path, file in _paths(cases, project).items():
        module = path.partition(".")[0]
        if module == "ops" and project.own_ops and BUILT_IN in Path(file).parents:
            raise UsageError(
                f"{file}: this built-in op needs opsweep's `ops` package, which clashes with the one in "
                f"{project.own_ops}; rename that one, or run the op without that folder"
            )
        if not project.has_module(module):
            nearby = [found.name for found in pkgutil.iter_modules(project.config_dirs)]
            hint = suggest(module, [*nearby, "torch", "ops"])
            raise UsageError(
                f"{file}: cannot import {path}: there is no module '{module}'{hint * ('mean' in hint)}"
            )


def find_devices(cases: Sequence[Case], executor: Executor) -> dict[str, Hardware]:
    devices = {case.device.name: case.device for case in cases}
    try:
        return {
            name: executor.ask(f"{DIAGNOSTICS}.find_hardware", device) for name, device in devices.items()
        }
    except WorkerLost as lost:
        raise UsageError(f"the worker cannot start: {lost}") from None


def present(found: dict[str, Hardware], required: bool = False) -> dict[str, str]:
    if not (names := {device: one.name for device, one in found.items() if one.name}) and required:
        raise UsageError("; ".join(absent(found, found).values()))
    return names


def absent(found: dict[str, Hardware], named: Collection[str]) -> dict[str, str]:
    """Why each device is missing. `auto` is silent on other makers' GPUs, which are not `named`."""
    return {
        device: f"device={device}: {one.absent}"
        for device, one in found.items()
        if one.absent and (device in named or not one.other_build or not present(found))
    }


def check_loading(cases: Sequence[Case], project: Project, executor: Executor) -> None:
    requests: list[tuple[str, object, str]] = [("check_path", *one) for one in _paths(cases, project).items()]
    for case in _one_of_each_kind(cases):
        requests += [("check_file", one, case.file) for one in inputs.tensors(case.inputs) if "file" in one]
    for request, subject, file in requests:
        # A module that crashes on import does so again when it is measured, and then costs only its own rows.
        try:
            with contextlib.suppress(WorkerLost):
                executor.ask(f"{DIAGNOSTICS}.{request}", subject)
        except UsageError as error:
            is_own = project.own_ops and str(subject).startswith("ops.")
            whose = f" (`ops` is the one in {project.own_ops})" if is_own else ""
            raise UsageError(f"{file}: {error}{whose}") from None


def _one_of_each_kind(cases: Sequence[Case]) -> Iterator[Case]:
    return iter({(id(case.impls), case.dtype.name, case.device.name): case for case in cases}.values())


def _paths(cases: Sequence[Case], project: Project) -> dict[str, str]:
    """Each dotted path that will be needed, with the file that names it."""
    paths: dict[str, str] = {}
    for case in _one_of_each_kind(cases):
        for impl in case.impls:
            if not unmet_need(case, impl, project.has_module):
                named = [*impl.paths, case.inputs] if isinstance(case.inputs, str) else impl.paths
                paths |= dict.fromkeys(named, case.file)
    return paths
