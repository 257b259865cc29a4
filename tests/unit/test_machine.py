"""What the runner finds out about a processor and a GPU, from stand-ins for the system's files and NVML."""

import sys
from types import SimpleNamespace

import pytest

from runner.system import cpu, machine
from runner.worker.devices.cuda import CudaDevice
from runner.worker.devices.nvml import Nvml
from tests.support.command import write


@pytest.fixture
def system(tmp_path, monkeypatch):
    def pretend(files, cores=range(64)):
        monkeypatch.setattr(cpu, "ROOT", write(tmp_path, files))
        monkeypatch.setattr(cpu, "_allowed", lambda: set(cores))

    return pretend


V1 = "sys/fs/cgroup/cpu,cpuacct"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ("0::/", {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ("0::/", {"sys/fs/cgroup/cpu.max": "9900000 100000"}, 64),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "300000 100000", "sys/fs/cgroup/a/b/cpu.max": "max 1"}, 3),
        ("4:cpu,cpuacct:/docker/f", {f"{V1}/cpu.cfs_quota_us": "400", f"{V1}/cpu.cfs_period_us": "100"}, 4),
        ("4:cpu,cpuacct:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100"}, 64),
        ("", {}, 64),
    ],
)
def test_the_threads_respect_a_quota(system, groups, files, cores):
    system({"proc/self/cgroup": groups, **files})
    assert cpu.available_cores() == cores


def test_a_name_tells_generations_apart(system):
    names = []
    for info in (
        "cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\n",
        "cpu family\t: 26\nmodel\t\t: 2\nmodel name\t: AMD EPYC\n",
        "CPU implementer\t: 0x41\nCPU part\t: 0xd0c\n",
        "CPU implementer\t: 0x41\nCPU part\t: 0xd4f\n",
    ):
        system({"proc/cpuinfo": info * 2})
        names.append(cpu.name.__wrapped__())
    assert len(set(names)) == 4
    assert names[0].startswith("AMD EPYC (family 25 model 1), ")
    assert machine.differences({"cpu": names[0]}, {"cpu": names[1]})
    unversioned = names[0].replace(" (family 25 model 1)", "")
    assert not machine.differences({"cpu": unversioned}, {"cpu": names[1]})
    assert machine.differences({"cpu": unversioned}, {"cpu": names[2]})


@pytest.mark.parametrize(("cores", "megabytes"), [([0], 32), ([0, 1], 32), ([1, 2], 128), ([3], 96)])
def test_the_last_level_caches_of_the_cores_in_use_add_up(system, cores, megabytes):
    files = {}
    for core in range(4):
        last = (3, "0-1", "32768K") if core < 2 else (3, "2-3", "98304K")
        for index, values in enumerate([(2, core, "1024K"), last]):
            folder = f"sys/devices/system/cpu/cpu{core}/cache/index{index}"
            names = ("level", "shared_cpu_list", "size")
            files |= {f"{folder}/{name}": str(value) for name, value in zip(names, values, strict=True)}
    system(files, cores)
    assert cpu.last_level_cache_bytes() == megabytes << 20


class Refused(Exception):
    pass


def warnings_from(monkeypatch, kind="GPU", **functions):
    def handle(uuid):
        if not uuid.startswith(kind):
            raise Refused
        return kind

    module = SimpleNamespace(
        NVMLError=Refused,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=handle,
        nvmlDeviceGetDeviceHandleFromMigDeviceHandle=lambda part: "GPU",
        **{f"nvmlDeviceGet{name}": function for name, function in functions.items()},
    )
    monkeypatch.setitem(sys.modules, "pynvml", module if kind else None)
    return CudaDevice.warnings(SimpleNamespace(_nvml=Nvml("1234")))


@pytest.mark.parametrize("kind", ["GPU", "MIG"])
@pytest.mark.parametrize("name", ["CurrentClocksEventReasons", "CurrentClocksThrottleReasons"])
def test_throttling_and_sharing_are_seen_by_either_name_and_on_a_mig_device(monkeypatch, kind, name):
    functions = {name: {"GPU": 0x4}.get, "ComputeRunningProcesses": {kind: [1, 2]}.get}
    assert warnings_from(monkeypatch, kind, **functions) == [
        "the GPU was throttled by its power or heat limit",
        "another process was using the GPU",
    ]


def test_what_nvml_cannot_tell_is_said(monkeypatch):
    [warning] = warnings_from(monkeypatch, ComputeRunningProcesses=lambda handle: [1])
    assert warning.startswith("NVML cannot tell whether the GPU was throttled")
    assert ["nvidia-ml-py" in one for one in warnings_from(monkeypatch, kind=None)] == [True, True]
