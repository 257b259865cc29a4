"""`runner.bench` where the process is the subject."""

import ctypes
import os
import subprocess
import sys
import threading
import time
import types

import pytest
import torch

import runner
from tests.support import ROOT
from tests.support.command import environment


def test_a_segfault_or_a_hang_costs_one_row(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer, base, caller = torch.nn.Linear(4, 4, device=device), torch.randn(2, 4, device=device), os.getpid()

    def elsewhere(x, view):
        assert os.getpid() != caller
        assert not torch.is_grad_enabled()
        assert x.data_ptr() == view.data_ptr()
        return layer(x)

    impls = {
        "right": lambda x, view: layer(x),
        "segfaults": lambda *_: ctypes.string_at(0),
        "hangs": lambda *_: time.sleep(600),
        "elsewhere": elsewhere,
    }
    with torch.no_grad():
        result = runner.bench(impls, args=(base, base[0]), isolate=True, timing={"iters": 8, "timeout_s": 1})
    assert list(result.rows["status"]) == ["ok", "crash", "timeout", "ok"], result
    assert result.rows["reason"][1] == "the worker was killed by SIGSEGV"
    assert "in <lambda>" in result.tracebacks["segfaults"]
    assert not list(tmp_path.iterdir())


def test_repeats_take_fresh_workers_which_need_not_find_the_functions_module(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "by_path", module := types.ModuleType("by_path"))
    module.__file__, module.os = "elsewhere.py", os
    exec("def logging(x, folder):\n    (folder / str(os.getpid())).touch()\n    return -x", vars(module))
    rows = runner.bench({"a": module.logging}, (torch.ones(1), tmp_path), repeats=2, timing={"iters": 1}).rows
    assert (rows["repeats"][0], len(list(tmp_path.iterdir()))) == (2, 2)


def test_what_cannot_be_sent_to_a_worker_is_named():
    lock = threading.Lock()
    with pytest.raises(runner.UsageError, match=r"impl a cannot be sent to a worker.*lock"):
        runner.bench({"a": lambda x: lock and x}, args=torch.ones(1), isolate=True)


def test_the_documented_examples_run_and_a_quick_call_imports_nothing_slow(tmp_path):
    blocks = [
        block.partition("```")[0]
        for page in ("README.md", "docs/python.md")
        for block in (ROOT / page).read_text().split("```python\n")[1:]
    ]
    first = blocks[0] + "\nimport sys; assert not {'pandas', 'hydra', 'torch._dynamo'} & sys.modules.keys()\n"
    script = "\n".join([first, *blocks[1:]])
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "speed-up over torch" in done.stdout


def test_the_first_call_in_a_process_leaves_pythons_generator_alone():
    script = """
import random, runner, torch
before = random.getstate()
print(runner.bench({"a": torch.relu}, torch.randn(8), timing={"iters": 1}))
assert random.getstate() == before
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
