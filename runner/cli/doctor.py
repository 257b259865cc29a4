"""`doctor`: what this machine offers, and the fix for what it lacks."""

import dataclasses
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from runner.config.catalog import Catalog
from runner.config.compose import Composer
from runner.core.case import DeviceSpec
from runner.core.errors import UsageError
from runner.core.outcome import Hardware
from runner.execution.project import Project
from runner.execution.protocol import DIAGNOSTICS, WorkerLost
from runner.execution.supervisor import Supervisor
from runner.report import text
from runner.system import cpu, machine
from runner.system.cache import cache_folder

OK, MISSING, BROKEN = "ok", "missing", "broken"
MOST_OF_A_KIND = 64


class Finding(NamedTuple):
    state: str
    name: str
    message: str
    fix: str = ""


def main(words: list[str], catalog: Catalog) -> int:
    """1 if something that is installed does not work. What is only missing is no failure."""
    if words:
        raise UsageError(f"doctor takes only --config-dir, not '{words[0]}'")
    project = Project.here(catalog.folders)
    supervisor, states = Supervisor(project), set()
    sections = {
        "Software": _software(project),
        "Devices": _devices(catalog, project, supervisor),
        "Peers": _peers(catalog, project, supervisor),
        "Clusters": _clusters(),
    }
    try:
        supervisor.start()
        for title, findings in sections.items():
            print(title)
            for finding in findings:
                states.add(finding.state)
                _show(finding)
    finally:
        supervisor.stop()
    return int(BROKEN in states)


def _show(finding: Finding) -> None:
    name = text.printable(finding.name)
    print(f"  {finding.state:7}  {name:17} {text.printable(finding.message)}", flush=True)
    if finding.fix:
        print(f"{'':29}fix: {text.printable(finding.fix)}", flush=True)


def _software(project: Project) -> Iterator[Finding]:
    versions = machine.versions()
    yield Finding(OK, "python", versions.pop("python"))
    yield Finding(OK, "libraries", ", ".join(f"{name} {version}" for name, version in versions.items()))
    if project.own_ops:
        message = f"the `ops` in {project.own_ops} clashes with opsweep's own"
        yield Finding(MISSING, "built-in ops", message, "rename that package if you want them too")
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = (
            f"cannot write {folder} ({error.strerror}), so every run compiles and measures ceilings anew"
        )
        yield Finding(BROKEN, "cache", message, "set OPSWEEP_CACHE_DIR to a folder that you can write")
    else:
        yield Finding(OK, "cache", str(folder))


def _devices(catalog: Catalog, project: Project, supervisor: Supervisor) -> Iterator[Finding]:
    for name in catalog.options("device"):
        try:
            device = DeviceSpec(**catalog.read("device", name))
            if project.own_ops:
                device.probes = {
                    key: path for key, path in device.probes.items() if not path.startswith("ops.")
                }
            if device.backend and device.timer:
                yield from _kind(device, supervisor)
        except UsageError as error:
            yield Finding(BROKEN, name, str(error))
        except WorkerLost as lost:
            yield Finding(BROKEN, name, str(lost))


def _kind(first: DeviceSpec, supervisor: Supervisor) -> Iterator[Finding]:
    """Every device of one kind."""
    others = (dataclasses.replace(first, name=f"{first.name}:{n}") for n in range(1, MOST_OF_A_KIND))
    for device in itertools.chain([first], others):
        hardware: Hardware = supervisor.ask(f"{DIAGNOSTICS}.find_hardware", device)
        if not hardware.name:
            if device is first:
                yield Finding(MISSING, device.name, hardware.absent or "", device.install)
            return
        yield Finding(OK, device.name, hardware.name)
        facts, ceilings, problems = supervisor.ask(f"{DIAGNOSTICS}.examine", device, cpu.available_cores())
        yield from (Finding(OK, f"  {name}", message) for name, message in facts.items())
        if ceilings:
            yield Finding(OK, "  ceilings", _ceilings(ceilings))
        yield from (Finding(BROKEN, f"  {name}", message) for name, message in problems.items())


def _ceilings(ceilings: dict[str, float]) -> str:
    rates = [
        f"{text.significant(rate)} TFLOP/s in {name.removesuffix('_tflop_per_s')}"
        for name, rate in ceilings.items()
        if name.endswith("_tflop_per_s")
    ]
    copy = f"a copy at {text.significant(ceilings['copy_gb_per_s'])} GB/s"
    return ", ".join([copy, *rates, f"the least work in {text.duration(ceilings['floor_us'])}"])


def _peers(catalog: Catalog, project: Project, supervisor: Supervisor) -> Iterator[Finding]:
    """Each package that an op's impl needs."""
    users: dict[str, dict[str, None]] = {}
    fixes: dict[str, str] = {}
    composer = Composer(catalog)
    for name in catalog.options("op"):
        try:
            op = composer.op(name)
        except UsageError as error:
            yield Finding(BROKEN, f"op={name}", str(error))
            continue
        for needs in (impl.needs for variant in op.variants for impl in variant.impls):
            for package in needs.packages:
                users.setdefault(package, {})[name] = None
                fixes[package] = fixes.get(package) or needs.install
    for package in sorted(users):
        used, fix = f"for {', '.join(users[package])}", fixes[package] or f"pip install {package}"
        if not project.has_module(package):
            yield Finding(MISSING, package, used, fix)
        elif problem := _import_problem(package, supervisor):
            yield Finding(BROKEN, package, problem, f"install a build that suits this torch: {fix}")
        else:
            versions = machine.versions([package]).items()
            own = [f"{name} {version}" for name, version in versions if name.startswith(package.lower())]
            yield Finding(OK, package, ", ".join([*own, used]))


def _import_problem(package: str, supervisor: Supervisor) -> str | None:
    try:
        problem: str | None = supervisor.ask(f"{DIAGNOSTICS}.import_problem", package)
    except WorkerLost as lost:
        return f"on importing it, {lost.failure.reason}"
    return problem


def _clusters() -> Iterator[Finding]:
    if version := machine.versions(["hydra_submitit_launcher"]).get("hydra_submitit_launcher"):
        yield Finding(OK, "launcher", f"hydra-submitit-launcher {version}")
    else:
        fix = "pip install hydra-submitit-launcher (opsweep's `slurm` extra)"
        yield Finding(MISSING, "launcher", "for hydra/launcher=submitit_slurm", fix)
    if found := shutil.which("sbatch"):
        yield Finding(OK, "sbatch", found)
    else:
        yield Finding(MISSING, "sbatch", "it is not on PATH", "use a login node of a Slurm cluster")
