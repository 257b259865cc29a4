import json
import shutil
import subprocess

import pytest
from torch.cuda import nvtx

from runner.api.caller import CallersProcess
from runner.worker.devices.cpu import CpuDevice
from runner.worker.measurement import Observer
from runner.worker.observers.roofline import Roofline
from tests.support.command import COMMAND, ROOT, environment, opsweep, quickly, write

PROJECT = {
    "op/product.yaml": """
        inputs: [{size: [256, 256]}, {size: [256, 256]}]
        rtol: 1e-3
        atol: 1e-3
        impls:
          torch: torch.mm
          "../odd name": products.in_two_steps
          shy: products.shy
          wrong: torch.add
    """,
    "op/once.yaml": "inputs: [{size: [8]}]\nimpls: {first: torch.neg, second: torch.negative}",
    "products.py": """
        import torch

        def in_two_steps(a, b):
            return a[:, :128] @ b[:128] + a[:, 128:] @ b[128:]

        def shy(a, b):
            if torch.autograd._profiler_enabled() and torch.autograd.profiler._is_profiler_enabled:
                raise RuntimeError("not while watched")
            return a @ b
    """,
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, device):
    folder = write(tmp_path_factory.mktemp("profile"), PROJECT)
    return quickly(
        folder,
        "op=product",
        "profile=true",
        "repeats=2",
        config=folder,
        device=device,
        isolate=device != "cpu",
    )


def test_a_profile_names_the_work_and_has_a_trace(sweep, device):
    profile = json.loads(sweep.row("torch")["profile"])
    assert profile["of"] == ("kernels" if device == "cuda" else "operators")
    spent = [entry["us"] for entry in profile["top"]]
    assert spent == sorted(spent, reverse=True)
    assert 0 < sum(spent) <= profile["total_us"] + 0.01
    assert any(("gemm" if device == "cuda" else "aten::mm") in entry["name"] for entry in profile["top"])
    events = json.loads((sweep.run / profile["trace"]).read_text())["traceEvents"]
    assert [event["name"] for event in events].count("aten::mm") == 1
    assert profile["trace"] in sweep.out


def test_each_timed_impl_has_one_trace_inside_the_run(sweep):
    named = {json.loads(sweep.row(impl)["profile"])["trace"] for impl in ("torch", "../odd name")}
    assert {str(path.relative_to(sweep.run)) for path in sweep.run.glob("traces/*")} == named
    assert sweep.row("wrong")[["status", "profile"]].tolist() == ["wrong", ""]


def test_a_profile_that_fails_leaves_the_time(sweep):
    row = sweep.row("shy")
    assert (row["status"], row["profile"]) == ("ok", "")
    assert "it could not be profiled: RuntimeError: not while watched" in row["notes"]


def test_cases_and_impls_are_marked_and_one_call_of_each_is_singled_out(tmp_path, monkeypatch):
    opened, ranges = [], []
    monkeypatch.setattr(CpuDevice, "is_gpu", True)
    monkeypatch.setattr(CallersProcess, "around_case", Observer.around_case)
    monkeypatch.setattr(Roofline, "on_finish", Observer.on_finish)
    monkeypatch.setattr(nvtx, "range_start", lambda name: opened.append(name) or ranges.append(tuple(opened)))
    monkeypatch.setattr(nvtx, "range_end", lambda mark: opened.pop())
    done = quickly(write(tmp_path, PROJECT), "op=once", config=tmp_path)
    case = "once default float"
    assert {(case, "inputs"), (case, "reference")} < set(ranges)
    assert [one for one in ranges if one[-1] == "once"] == [(case, "first", "once"), (case, "second", "once")]
    assert opened == []
    assert set(done.rows["profile"]) == {""}
    assert not (done.run / "traces").exists()


def test_profile_is_a_switch(tmp_path):
    opsweep(tmp_path, "op=hbc", "profile=yes").assert_refused("profile must be true or false")


@pytest.mark.gpu
def test_a_gpu_profile_has_our_kernel_in_every_case(tmp_path):
    done = opsweep(
        tmp_path,
        "op=hbc",
        "variant=plain",
        "impl=numba",
        "dtype=half,float",
        "device=cuda",
        "profile=true",
        isolate=True,
    )
    done.assert_all_ok()
    tops = [json.loads(profile)["top"] for profile in done.rows["profile"]]
    assert [[entry["name"].startswith("ops_calibration") for entry in top] for top in tops] == [[True]] * 2


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_the_documented_ncu_command_profiles_one_call(tmp_path):
    page = (ROOT / "docs" / "profiling.md").read_text().replace("\\\n", "")
    [line] = [line for line in page.splitlines() if line.startswith("ncu ")]
    ncu, _, case = line.partition("python -m runner")
    command = [*ncu.split(), *COMMAND, *case.split()]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=300
    )
    if "ERR_NVGPUCTRPERM" in done.stdout:
        pytest.skip("this user may not read the GPU's counters")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count('Profiling "ops_calibration') == 1, done.stdout
