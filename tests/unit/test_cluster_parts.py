"""The locks, and the files of many writers."""

import errno
import fcntl
import json
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from runner.core.rows import blank
from runner.execution.cluster import attempts
from runner.execution.cluster.attempts import Attempt
from runner.execution.cluster.locks import WHOLE_MACHINE, DeviceLocks
from runner.results import codec, store
from runner.results.store import Run
from runner.worker.devices.cuda import CudaDevice
from tests.support.command import environment


class MustWait(Exception):
    pass


def impatient(folder):
    def give_up():
        raise MustWait

    return DeviceLocks(folder, give_up, give_up)


@pytest.mark.parametrize(
    ("first", "second", "clash"),
    [
        (WHOLE_MACHINE, WHOLE_MACHINE, True),
        (WHOLE_MACHINE, ("a",), True),
        (("a",), WHOLE_MACHINE, True),
        (("a",), ("a",), True),
        (("b",), ("a", "b"), True),
        (("a",), ("b",), False),
    ],
)
def test_only_jobs_on_different_gpus_overlap(tmp_path, first, second, clash):
    one, other = impatient(tmp_path), impatient(tmp_path)
    one.take(first)
    if clash:
        with pytest.raises(MustWait):
            other.take(second)
        one.release()
    other.take(second)
    with pytest.raises(MustWait):
        impatient(tmp_path).take(second)


def test_machines_that_share_the_folder_do_not_wait_for_each_other(tmp_path, monkeypatch):
    here, there = impatient(tmp_path), impatient(tmp_path)
    here.take(WHOLE_MACHINE)
    monkeypatch.setattr(platform, "node", lambda: "another")
    there.take(WHOLE_MACHINE)
    with pytest.raises(MustWait):
        here.take(("a",))


def test_a_killed_job_frees_its_turn(tmp_path):
    script = "import pathlib, sys; from runner.execution.cluster.locks import DeviceLocks; "
    script += (
        "(locks := DeviceLocks(pathlib.Path(sys.argv[1]), print, print)).take(()); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], env=environment(), **pipes) as holder:
        holder.stdout.readline()
        DeviceLocks(tmp_path, holder.kill, holder.wait).take(WHOLE_MACHINE)
        assert holder.wait() < 0


def test_a_file_system_without_locks_falls_back_on_the_machines_own(tmp_path, monkeypatch):
    def flock(file, mode, real=fcntl.flock):
        if os.path.dirname(file.name) == str(tmp_path / "shared"):
            raise OSError(errno.ENOSYS, "no locks")
        real(file, mode)

    (tmp_path / "shared").mkdir()
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (one := impatient(tmp_path / "shared")).take(WHOLE_MACHINE)
    with pytest.raises(MustWait):
        impatient(tmp_path / "shared").take(WHOLE_MACHINE)
    one.release()


def test_a_gpu_is_known_by_its_uuid_whatever_its_number(monkeypatch):
    def units(name, *visible):
        gpus = [SimpleNamespace(name="Card", major=9, uuid=uuid, L2_cache_size=1) for uuid in visible]
        monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
        return CudaDevice(name).units

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert units("cuda:1", "a", "b") == units("cuda", "b") == ("b",)
    assert units("cuda", "a", "b") == ("a", "b")


def row(impl, time_us=1.0):
    return blank() | {"impl": impl, "repeat": 0, "status": "ok", "time_us": time_us}


def test_a_torn_line_of_one_job_costs_no_other_row_and_no_row_comes_twice(tmp_path):
    run = Run.create(str(tmp_path))
    (tmp_path / store.LAUNCHED).mkdir()
    run.append([row("gathered")])
    killed, requeued, other = (Attempt.claim(run, task) for task in (2, 2, 10))
    killed.append([row("gathered", 2.0), row("a")])
    with (killed.folder / store.ROWS).open("a") as file:
        file.write(json.dumps(codec.encode(row("b")))[:30])
    requeued.append([row("a", 2.0), row("b")])
    other.append([row("c")])
    (other.folder / store.LOG).write_text("a traceback\n")
    expected = [row(impl) for impl in ("gathered", "a", "b", "c")]

    assert list(run.rows()) == expected
    attempts.gather(run)
    assert list(run.rows()) == list(run.own_rows()) == expected
    assert (tmp_path / store.LOG).read_text() == "a traceback\n"


def test_each_machine_keeps_its_own_hardware_and_ceilings():
    def job(name, gpu, rate):
        devices = {"cpu": "Xeon"} | ({"cuda": gpu} if gpu else {})
        ceilings = {"cpu, 4 threads": {"copy_gb_per_s": rate}} | ({"cuda": {"floor_us": rate}} if gpu else {})
        return {"machine": {"name": name, "system": "Linux", "devices": devices}, "ceilings": ceilings}

    idle = {"machine": {"name": "n9", "system": "Linux", "devices": {}}, "ceilings": {}}
    found = attempts.machines([job("n2", "H100", 2), job("n1", "A100", 1), job("n3", None, 3), idle])

    devices = {"cpu": "Xeon", "cuda": "A100 or H100"}
    assert found["machine"] == {"name": "n1, n2, n3", "system": "Linux", "devices": devices}
    assert found["ceilings"] == {
        "cpu, 4 threads": {"copy_gb_per_s": 3},
        "cuda (A100)": {"floor_us": 1},
        "cuda (H100)": {"floor_us": 2},
    }
    assert found["machines"]["n2"]["ceilings"]["cpu, 4 threads"] == {"copy_gb_per_s": 2}
