"""`doctor`: what this machine offers, and the fix for what it lacks."""

import dataclasses
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runner import machine
from runner.cache import cache_folder
from runner.config import ops, plan
from runner.config.catalog import Catalog
from runner.config.command import quoted
from runner.config.schema import Device, check_keys
from runner.errors import UsageError
from runner.protocol import Examine, FindDevice, Findings, Hardware, TryPackage
from runner.results import text
from runner.supervisor import Supervisor, WorkerLost

OK, MISSING, BROKEN = "ok", "missing", "broken"
MOST_OF_A_KIND = 64


class Finding(NamedTuple):
    state: str
    name: str
    told: str
    fix: str = ""


def main(catalog: Catalog) -> int:
    """1 if something that is installed does not work. What is only missing is no failure."""
    with tempfile.TemporaryDirectory() as folder:
        supervisor = Supervisor(catalog.folders, Path(folder) / "worker.log")
        sections = {
            "Software": _software(),
            "Devices": _devices(catalog, supervisor),
            "Peers": _peers(catalog, supervisor),
            "Clusters": _clusters(),
        }
        states = set()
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
    print(f"  {finding.state:7}  {name:17} {text.printable(finding.told)}", flush=True)
    if finding.fix:
        print(f"{'':29}fix: {text.printable(finding.fix)}", flush=True)


def _software() -> Iterator[Finding]:
    versions = machine.versions()
    yield Finding(OK, "python", versions.pop("python"))
    yield Finding(OK, "libraries", ", ".join(f"{name} {version}" for name, version in versions.items()))
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        told = f"cannot write {folder} ({error.strerror}), so every run compiles and measures ceilings anew"
        yield Finding(BROKEN, "cache", told, "set OPSWEEP_CACHE_DIR to a folder that you can write")
    else:
        yield Finding(OK, "cache", str(folder))


def _devices(catalog: Catalog, supervisor: Supervisor) -> Iterator[Finding]:
    for name, path in catalog.options("device").items():
        try:
            config = catalog.read("device", name)
            check_keys(Device, config, str(path))
            if (device := dataclasses.replace(Device(**config), name=name)).clock:
                yield from _kind(device, supervisor)
        except UsageError as error:
            yield Finding(BROKEN, name, str(error))
        except WorkerLost as lost:
            yield Finding(BROKEN, name, supervisor.last_words() or str(lost))


def _kind(first: Device, supervisor: Supervisor) -> Iterator[Finding]:
    """Every device of one kind."""
    others = (dataclasses.replace(first, name=f"{first.name}:{n}") for n in range(1, MOST_OF_A_KIND))
    for device in itertools.chain([first], others):
        hardware: Hardware = supervisor.ask(FindDevice(device))
        if not hardware.name:
            if device is first:
                yield Finding(MISSING, device.name, hardware.absent or "", device.install)
            return
        yield Finding(OK, device.name, hardware.name)
        findings: Findings = supervisor.ask(Examine(device, plan.available_cores()))
        yield from (Finding(OK, f"  {name}", told) for name, told in findings.facts.items())
        if findings.ceilings:
            yield Finding(OK, "  ceilings", _ceilings(findings.ceilings))
        yield from (Finding(BROKEN, f"  {name}", told) for name, told in findings.problems.items())


def _ceilings(ceilings: dict[str, float]) -> str:
    rates = [
        f"{text.significant(rate)} TFLOP/s in {name.removesuffix('_tflop_per_s')}"
        for name, rate in ceilings.items()
        if name.endswith("_tflop_per_s")
    ]
    copy = f"a copy at {text.significant(ceilings['copy_gb_per_s'])} GB/s"
    return ", ".join([copy, *rates, f"the least work in {text.duration(ceilings['floor_us'])}"])


def _peers(catalog: Catalog, supervisor: Supervisor) -> Iterator[Finding]:
    """Each package that an op's impl needs."""
    users: dict[str, dict[str, None]] = {}
    fixes: dict[str, str] = {}
    for name in catalog.options("op"):
        try:
            op = ops.parse(plan.compose([f"op={quoted(name)}", "shape='${op}/all'"], catalog)["op"], catalog)
        except UsageError as error:
            yield Finding(BROKEN, f"op={name}", str(error))
            continue
        for needs in (impl.needs for variant in op.variants for impl in variant.impls):
            for package in needs.packages:
                users.setdefault(package, {})[name] = None
                fixes[package] = fixes.get(package) or needs.install
    for package in sorted(users):
        used, fix = f"for {', '.join(users[package])}", fixes[package] or f"pip install {package}"
        installed, problem = _try_package(package, supervisor)
        if not installed:
            yield Finding(MISSING, package, used, fix)
        elif problem:
            yield Finding(BROKEN, package, problem, f"install a build that suits this torch: {fix}")
        else:
            versions = machine.versions([package]).items()
            own = [f"{name} {version}" for name, version in versions if name.startswith(package.lower())]
            yield Finding(OK, package, ", ".join([*own, used]))


def _try_package(package: str, supervisor: Supervisor) -> tuple[bool, str | None]:
    try:
        installed, problem = supervisor.ask(TryPackage(package))
    except WorkerLost as lost:
        return True, f"on importing it, {str(lost).partition(';')[0]}"
    return installed, problem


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
