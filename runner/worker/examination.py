"""The worker's side of `doctor`: what a device and a package turn out to be when they are used."""

import importlib
import importlib.util

import torch

from runner.config.schema import Device
from runner.errors import describe
from runner.protocol import Findings
from runner.worker import roofline
from runner.worker.calls import find
from runner.worker.clock import clock_for
from runner.worker.settings import Settings


def of_device(device: Device, threads: int) -> Findings:
    """The device must be present."""
    clock, findings = clock_for(device), Findings()
    Settings(threads).apply()
    clock.begin_case()
    findings.facts.update(clock.facts())
    try:
        dtypes = {"float": torch.float32} | ({"half": torch.float16} if clock.device.type == "cuda" else {})
        for name, dtype in dtypes.items():
            findings.ceilings.update(roofline.ceilings(clock, threads, dtype))
            if rate := findings.ceilings.pop("tflop_per_s", None):
                findings.ceilings[f"{name}_tflop_per_s"] = rate
    except Exception as error:
        findings.problems["ceilings"] = describe(error)
    for name, path in device.probes.items():
        try:
            findings.facts[name] = str(find(path)(clock.device))
        except Exception as error:
            findings.problems[name] = describe(error)
    clock.end_case()
    return findings


def of_package(name: str) -> tuple[bool, str | None]:
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        return False, None
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        return True, describe(error)
    return True, None
