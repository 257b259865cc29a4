from runner.config import command, plan
from runner.config.catalog import Catalog
from runner.config.compose import Composer
from runner.core.case import DeviceSpec
from runner.execution import sweep
from runner.execution.project import Project
from runner.worker.ceilings import Ceilings
from runner.worker.service import Worker
from tests.support import ROOT


def planned(*words, config=ROOT / "examples"):
    catalog = Catalog([config])
    return plan.plan_command(command.parse(list(words), catalog), Composer(catalog))


def worker():
    return Worker([], Ceilings(stores=False))


def device_named(name):
    return worker().timer(DeviceSpec(**Catalog().read("device", name))).device


def present(devices):
    """The devices on which a sweep over `devices` measures."""
    both = planned("op=softmax", f"device={devices}")
    local = sweep.LocalSweep(both.cases, {}, worker(), Project.here([ROOT / "examples"]), None)
    local.begin({job["device"]["name"] for job in both.jobs}, (), lambda: None)
    return list(local.session.hardware)
