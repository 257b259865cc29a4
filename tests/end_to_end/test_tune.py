"""Searches in worker processes: crashes, hangs, interruptions, parallel compiling and launchers."""

import itertools
import json
import os
import pty
import signal
import subprocess
import threading

import pytest
import torch

import runner
from runner.execution import tryouts
from runner.system import cpu
from tests.support import ROOT
from tests.support.cluster import require_submitit
from tests.support.command import COMMAND, environment, opsweep, write
from tests.unit.conftest import said as said

PROJECT = {
    "op/risky.yaml": """
        inputs: [{size: [n]}]
        shapes: {n: 8}
        impls:
          torch: torch.sin
          mine: {call: risky.sine, params: {kind: [slow, fast]}}
    """,
    "risky.py": """
        import ctypes, functools, os, time

        def log(*words):
            with open("calls.log", "a") as file:
                print(*words, file=file)

        @functools.cache
        def build(kind):
            begun = time.time()
            time.sleep(0.3)
            log("build", os.getpid(), begun, time.time())

        def sine(x, kind):
            if kind == "crashes":
                ctypes.string_at(0)
            while kind == "hangs" and not os.path.exists("go"):
                time.sleep(0.01)
            if isinstance(kind, int):
                build(kind)
            begun = time.time()
            time.sleep(0 if kind == "fast" else 0.005)
            log("call", kind, begun, time.time())
            return x.sin()
    """,
}
TUNE = ["tune", "-cd", ".", "op=risky", "device=cpu", "timing=quick", "out=run"]


@pytest.fixture(autouse=True)
def _latest(tmp_path):
    (tmp_path / "outputs").mkdir()


def stored(folder, name="tries.jsonl"):
    files = sorted((folder / "run").rglob(name))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def kinds(*names):
    return f"op.impls.mine.params.kind=[{','.join(map(str, names))}]"


def test_a_crash_and_a_hang_each_cost_one_try(tmp_path):
    words = kinds("crashes", "slow", "hangs", "fast"), "timing.timeout_s=1"
    outcome = opsweep(write(tmp_path, PROJECT), *TUNE, *words, isolate=True)
    outcome.assert_all_ok()
    assert [one["status"] for one in stored(tmp_path)] == ["crash", "ok", "timeout", "ok"]
    assert stored(tmp_path, "winners.jsonl")[0]["params"] == {"kind": "fast"}
    assert "crash: 1 try of mine, such as kind=crashes" in outcome.out


def test_a_killed_search_shows_its_best_keeps_its_tries_and_goes_on(tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, *TUNE, kinds("slow", "fast", "hangs", "last")]
    with subprocess.Popen(
        command, cwd=write(tmp_path, PROJECT), env=environment(TERM="xterm", COLUMNS="200"), stderr=theirs
    ) as process:
        shown = b""
        while b"mine kind=fast" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGKILL)
    os.close(ours), os.close(theirs)
    assert len(stored(tmp_path)) == 2
    with (tmp_path / "run" / "tries.jsonl").open("a") as file:
        file.write('{"op": "ris')

    (tmp_path / "risky.py").write_text("# edited\n" + (code := (tmp_path / "risky.py").read_text()))
    opsweep(tmp_path, "resume", "run").assert_refused("risky.py changed")
    write(tmp_path, {"risky.py": code, "go": ""})
    assert opsweep(tmp_path, "resume", "run").code == 0
    lines = (tmp_path / "run" / "tries.jsonl").read_text().splitlines()
    assert [json.loads(line)["params"]["kind"] for line in lines] == [
        "slow",
        "fast",
        "hangs",
        "last",
    ]
    [entry] = json.loads((tmp_path / "run" / "tuned.json").read_text())["entries"]
    assert (entry["params"], entry["tries"]) == ({"kind": "fast"}, 4)

    calls = (tmp_path / "calls.log").read_text()
    assert opsweep(tmp_path, "resume", "run").code == 0
    assert (tmp_path / "calls.log").read_text() == calls


def test_configs_compile_in_several_workers_and_never_while_one_is_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "available_cores", lambda: 2)
    monkeypatch.setattr(tryouts, "WORTH_STARTING_S", 0.1)
    opsweep(write(tmp_path, PROJECT), *TUNE, kinds(*range(7)), isolate=True).assert_all_ok()
    events = [line.split() for line in (tmp_path / "calls.log").read_text().splitlines()]
    builds = [(float(start), float(end), pid) for what, pid, start, end in events if what == "build"]
    assert any(a[0] < b[1] and b[0] < a[1] for a, b in itertools.combinations(builds, 2))
    assert len({pid for *_, pid in builds}) == 2
    for kind in map(str, range(7)):
        _, *timed = [float(start) for what, its, start, _ in events if (what, its) == ("call", kind)]
        assert timed
        assert not [call for call in timed for start, end, _ in builds if start < call < end]


def test_shapes_spread_over_a_launchers_jobs(tmp_path):
    require_submitit()
    write(tmp_path, PROJECT | {"shape/risky/a.yaml": "n: 4", "shape/risky/b.yaml": "n: 5"})
    assert opsweep(tmp_path, *TUNE, "shape=a,b", "hydra/launcher=submitit_local").code == 0
    entries = json.loads((tmp_path / "run" / "tuned.json").read_text())["entries"]
    assert [(one["shape"]["n"], one["params"]["kind"]) for one in entries] == [(4, "fast"), (5, "fast")]
    assert len(list(tmp_path.glob("run/launched/*/tries.jsonl"))) == 2


def test_a_python_call_survives_a_crash_and_says_when_it_could_not(said):
    def kernel(x, crashes):
        return os.abort() if crashes else x.sin()

    keys = {"args": torch.randn(8), "reference": torch.sin, "timing": "quick"}
    assert runner.tune(kernel, params={"crashes": [True, False]}, **keys).best == {"crashes": False}
    assert said == []
    lock = threading.Lock()
    assert runner.tune(lambda x, a: lock and x.sin(), params={"a": [1]}, **keys).best == {"a": 1}
    assert "fallback" in said[0]


@pytest.mark.parametrize(
    ("op", "device", "shape"),
    [
        ("transpose", "cpu", "rows=70 cols=33"),
        pytest.param("conv3x3", "cuda", "batch=2 channels=3 height=37 width=70", marks=pytest.mark.gpu),
        pytest.param("matmul", "cuda", "m=200 n=136 k=72", marks=pytest.mark.gpu),
    ],
)
def test_the_examples_are_tuned(tmp_path, op, device, shape):
    words = f"op={op}", f"device={device}", *(f"shape.{field}" for field in shape.split())
    opsweep(
        tmp_path, "tune", "-cd", ROOT / "examples", *words, "budget=6", "timing=quick", "out=run"
    ).assert_all_ok()
    assert [one["status"] for one in stored(tmp_path)] == ["ok"] * 6


def test_the_triton_example_is_right_in_its_interpreter(tmp_path):
    pytest.importorskip("triton")
    words = (
        "op=matmul",
        "impl=triton",
        "device=cpu",
        "op.needs.devices=[cpu]",
        "op.impls.autotuned.needs.packages=[absent]",
    )
    small = (
        "shape.m=40",
        "shape.n=70",
        "shape.k=24",
        "timing.iters=1",
        "timing.warmup=0",
        "budget=2",
        "out=run",
    )
    assert (
        opsweep(
            tmp_path, "tune", "-cd", ROOT / "examples", *words, *small, env={"TRITON_INTERPRET": "1"}
        ).code
        == 0
    )
    assert [one["status"] for one in stored(tmp_path)] == ["ok"] * 2
