"""A run never mixes two versions of its work, loses a part of a sweep, or holds a secret."""

import json
import shutil

import numpy as np
import pytest

import runner
from runner.results import csv_file, runs, store
from runner.results.store import Run
from tests.support.command import opsweep, quickly, write

OP = """
inputs: [{size: [n]}, {file: shift.npy}]
kwargs: {alpha: 2}
impls: {torch: torch.add, mine: adding.add}
"""
FILES = {
    "op/add.yaml": OP,
    "adding.py": "from helping import times\ndef add(x, y, alpha, **unused):\n    return x + times(y, alpha)",
    "helping.py": "def times(y, alpha):\n    return y * alpha",
    "csrc/add.cu": "",
}


@pytest.fixture
def project(tmp_path):
    np.save(tmp_path / "shift.npy", np.float32([0.5]))
    return write(tmp_path, FILES)


def measure(project, out, *words):
    outcome = quickly(project, "op=add", "shape.n=8,9", f"out={out}", *words, config=project)
    assert outcome.code == 0, outcome.out + outcome.err
    return project / out


def interrupt(run, rows):
    """Leaves the folder as Ctrl-C would have after so many rows."""
    lines = (run / "rows.jsonl").read_text().splitlines(keepends=True)
    (run / "rows.jsonl").write_text("".join(lines[:rows]))
    Run(run).amend(finished=False)
    runs.export(Run(run), runs.read(run))


def verdicts(project):
    outcome = opsweep(project, "compare", "old", "new", "--format=json", "--threshold=9900%")
    return outcome.code, {row["verdict"] for row in json.loads(outcome.out)["rows"]} - {"same", "faster"}


@pytest.mark.parametrize(
    ("old", "new"),
    [("alpha: 2", "alpha: 3"), ("{size: [n]}", "{size: [n], range: [0, 1]}"), ("[n]}", "[2, n]}"), ("", "")],
)
def test_other_kwargs_or_inputs_are_not_the_same_work(project, old, new):
    measure(project, "old")
    write(project, {"op/add.yaml": OP.replace(old, new)})
    np.save(project / "shift.npy", np.float32([0.5 if old else 0.25]))
    measure(project, "new")
    assert verdicts(project) == (3, {"changed"})


def test_other_code_or_another_folder_is_the_same_work(project, tmp_path_factory):
    old = measure(project, "old")
    moved = shutil.copytree(project, tmp_path_factory.mktemp("moved") / "project")
    write(moved, {"adding.py": FILES["adding.py"] + " + 0", "op/add.yaml": OP + "fixed: [1]"})
    codes = [runner.load(run).query("impl == 'mine'")["code"].iloc[0] for run in (old, measure(moved, "new"))]
    assert (verdicts(moved), len(set(codes))) == ((0, set()), 2)


@pytest.mark.parametrize("name", ["", "summary.json", "results.csv"])
@pytest.mark.parametrize(("side", "rows"), [("OLD", 2), ("NEW", 2), ("NEW", 4)])
def test_an_unfinished_run_never_passes_until_it_is_resumed(project, side, rows, name):
    sides = {one: measure(project, one, "repeats=2") for one in ("OLD", "NEW")}
    interrupt(sides[side], rows)
    words = "compare", sides["OLD"] / name, sides["NEW"] / name, "--threshold=9900%"
    outcome = opsweep(project, *words)
    assert (outcome.code, f"{side} is unfinished" in outcome.out) == (3, True)
    assert opsweep(project, "resume", side).code == opsweep(project, *words).code == 0


@pytest.mark.parametrize("name", ["summary.json", "results.csv"])
def test_a_copy_of_a_runs_file_is_that_run(project, name):
    shutil.copy(measure(project, "run") / name, project / f"baseline_{name}")
    opsweep(project, "compare", f"baseline_{name}", "run").assert_refused("the same run", "`out`")


@pytest.mark.parametrize("name", ["adding.py", "helping.py", "shift.npy", "csrc/add.cu"])
def test_resume_refuses_a_changed_file_by_name(project, name):
    interrupt(run := measure(project, "run"), 2)
    before, rows = (project / name).read_bytes(), (run / "rows.jsonl").read_bytes()
    (project / name).write_bytes(before + b"\n")
    opsweep(project, "resume", "run").assert_refused(str(project / name))
    assert (run / "rows.jsonl").read_bytes() == rows
    (project / name).write_bytes(before)
    assert opsweep(project, "resume", "run").code == 0


def test_what_torchs_compiler_generates_is_not_among_the_sources(project):
    compiled = "+op.impls.mine={call:adding.add,compile:{backend:aot_eager}}"
    outcome = quickly(
        project, "op=add", "shape.n=8", "~op.impls.mine", compiled, config=project, isolate=True
    )
    outcome.assert_all_ok()
    names = ("adding.py", "helping.py", "shift.npy", "csrc/add.cu")
    assert set(Run(outcome.run).record()["sources"]) == {str(project / name) for name in names}


def test_code_that_is_edited_between_two_repeats_ends_the_run(project):
    edits = "def count(case):\n    if case.shape.n == 9:\n        open('helping.py', 'a').write('#')"
    write(project, {"editing.py": edits + "\n    return 1"})
    outcome = quickly(
        project, "op=add", "shape.n=8,9", "repeats=2", "+op.flops=editing.count", config=project
    )
    assert (outcome.code, "helping.py changed during the run" in outcome.err) == (2, True)


@pytest.mark.parametrize("name", ["summary.json", "results.csv", "report.html"])
def test_out_overwrites_nobodys_file(project, name):
    write(project, {f"theirs/{name}": "mine"})
    quickly(project, "op=add", "shape.n=8", "out=theirs", config=project).assert_refused(name)
    assert [path.read_text() for path in (project / "theirs").iterdir()] == ["mine"]


def test_a_folder_that_was_killed_while_starting_can_be_used_again(project):
    starting = Run.create(str(project / "run"))
    write(project, {"run/worker.log": "importing"})
    quickly(project, "op=add", "shape.n=8", "out=run", config=project).assert_refused("already holds a run")
    starting.unlock()
    opsweep(project, "resume", "run").assert_refused("run its command again")
    assert len(runner.load(measure(project, "run"))) == 4


def test_a_message_points_to_no_log_that_was_deleted(project, monkeypatch):
    write(project, {"broken/torch.py": "import os\nos._exit(7)"})
    monkeypatch.syspath_prepend(project / "broken")
    outcome = quickly(project, "op=add", "shape.n=8", "out=run", config=project, isolate=True)
    outcome.assert_refused("exited with status 7")
    assert "worker.log" not in outcome.err


def test_the_rows_are_not_the_file_that_is_locked(tmp_path, monkeypatch):
    locked = []
    monkeypatch.setattr(store.fcntl, "flock", lambda file, how: locked.append(file.name))
    Run.create(str(tmp_path)).is_locked()
    assert set(locked) == {str(tmp_path / ".lock")}


@pytest.mark.parametrize(
    ("parts", "key", "values"),
    [
        ("[{seed: 1}, {seed: 2}, {}]", "seed", [1, 2, 0]),
        ("[{timing: quick}, {timing: brief}]", "timing", ["quick", "brief"]),
        ("[{}, {timing.iters: 3}]", "timing.iters", [None, 3]),
        ("[{op.kwargs.alpha: 3}, {}]", "op.kwargs.alpha", [3, 2]),
        ("[{+op.rtol: 0.1, seed: 5}, {seed: 5}]", "op.rtol", [0.1, None]),
    ],
)
def test_parts_that_differ_only_in_their_work_are_all_measured_and_told_apart(project, parts, key, values):
    sweep = f"op: add\nshape.n: 8\ndevice: cpu\nimpl: mine\ntiming: quick\nparts: {parts}"
    outcome = opsweep(write(project, {"sweep/parts.yaml": sweep}), "-cd", ".", "sweep=parts")
    settings = list(map(json.loads, outcome.rows["settings"]))
    assert [one[key] for one in settings] == values
    assert (settings[0].keys(), outcome.err.count("warning")) == ({"cache", "threads", key}, 0)


def test_text_from_the_environment_is_stored_as_its_reference(project, monkeypatch):
    op = OP.replace(
        "mine: adding.add", "mine: {call: adding.add, kwargs: '${op.kwargs}', check: keyed.check}"
    )
    op = op.replace("{alpha: 2}", """{alpha: 2, key: "x-${oc.env:KEY}", more: ["${op.kwargs.key}"]}""")
    files = {
        "op/add.yaml": op.replace("torch: torch.add", "first: adding.add"),
        "keyed.py": "check = lambda *_: None",
    }
    files["adding.py"] = (
        "def add(x, y, alpha, key, more):\n    assert [key] == more and key[::-1] == '2retnuh-x'"
    )
    files["adding.py"] += "\n    return x + y"
    monkeypatch.setenv("KEY", "hunter2")
    interrupt(run := measure(write(project, files), "run"), 2)
    assert [path.name for path in run.iterdir() if b"hunter2" in path.read_bytes()] == []
    assert opsweep(project, "resume", "run").code == 0
    assert list(runner.load(run)["status"]) == ["ok"] * 4
    monkeypatch.delenv("KEY")
    opsweep(project, "resume", "run").assert_refused("KEY")


def test_an_error_does_not_quote_text_from_the_environment(project, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    files = {"op/add.yaml": OP.replace("alpha: 2", "alpha: '${oc.env:KEY}'") + "reference: adding.first"}
    files["adding.py"] = "first = lambda x, y, alpha: x\ndef add(x, y, alpha):\n    raise ValueError(alpha)"
    outcome = quickly(write(project, files), "op=add", "shape.n=8", config=project, isolate=True)
    assert outcome.row("mine")["reason"] == "ValueError: ***"
    assert [path.name for path in outcome.run.iterdir() if b"hunter2" in path.read_bytes()] == []


def test_csv_carries_no_terminal_escape():
    assert csv_file.as_csv(["a"], [["x\x1b[2J\x9by\x07"]]) == "a\nx [2J y \n"
