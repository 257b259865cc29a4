import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from numba.core import event

from ops.backend import cpu
from ops.backend.layout import Definition, Pointer, record
from tests.support import ROOT

HELPER = "from ops.backend.layout import helper\n\n@helper\ndef answer():\n    return {}\n"
KERNELS = """
import importlib.util
import json
from typing import NamedTuple

import torch
from numba.core import event

from helpers import answer
from ops.backend import cpu
from ops.backend.layout import Definition, Pointer, record

class Task(NamedTuple):
    out: Pointer

def define(target, offset):
    def on_cpu(task, part, parts):
        task.out[0] = answer() + offset

    def on_cuda(task):
        task.out[0] = answer() + offset

    return Definition(on_cpu if target == "cpu" else on_cuda, [record(Task, out=torch.int64)])

with event.install_recorder("numba:compile") as compiles:
    out, results = torch.zeros(1, dtype=torch.int64), []
    for offset in (0, 100):
        cpu.kernel(define)("cpu", offset)(1, out.data_ptr())
        results.append(int(out))
found = {"cpu": ["compiled" if compiles.buffer else "cached", results]}

if importlib.util.find_spec("numba_cuda"):
    from ops.backend import cuda
    from ops.backend.codegen import cuda_compile
    from ops.calibration.cuda_two_pass import _prepare

    calls, real = [], cuda_compile.compile_kernel
    cuda_compile.compile_kernel = lambda *args: calls.append(args) or real(*args)
    kernels = {"cuda": cuda.kernel(32)(define)("cuda", 0), "family": _prepare(torch.int64, False)}
    for name, kernel in kernels.items():
        calls.clear()
        cubin = kernel.cubin((9, 0))
        found[name] = ["compiled" if calls else "cached", hash(int.from_bytes(cubin))]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """What three processes did, each after some edits to a user's helper and to a copy of `ops`."""
    folder = tmp_path_factory.mktemp("cache")
    ops = shutil.copytree(ROOT / "ops", folder / "site" / "ops")
    (folder / "kernels.py").write_text(KERNELS)
    path = os.pathsep.join([str(ops.parent), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"OPSWEEP_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": path}

    def run(answer, edited):
        (folder / "helpers.py").write_text(HELPER.format(answer))
        for file in (ops / "calibration" / name for name in edited):
            file.write_text(f"{file.read_text()}# edited\n")
        done = subprocess.run(
            [sys.executable, "kernels.py"], cwd=folder, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run(1, []), run(1, ["bench.py", "peers.py", "reference.py"]), run(22, ["arithmetic.py"])


@pytest.mark.xdist_group("cache")
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_second_process_hits_and_an_edited_helper_misses(processes, target):
    if target == "cuda":
        pytest.importorskip("numba_cuda")
    first, second, edited = (found[target] for found in processes)
    assert (first[0], second[0], edited[0]) == ("compiled", "cached", "compiled")
    assert first[1] == second[1] != edited[1]
    assert target == "cuda" or (second[1], edited[1]) == ([1, 101], [22, 122])


@pytest.mark.xdist_group("cache")
def test_a_familys_benchmark_code_can_be_edited_without_recompiling_but_not_its_arithmetic(processes):
    pytest.importorskip("numba_cuda")
    assert [found["family"][0] for found in processes] == ["compiled", "cached", "compiled"]


class Task(NamedTuple):
    out: Pointer


def writing(value):
    def body(task, part, parts):
        task.out[0] = value

    return Definition(body, [record(Task, out=torch.int64)])


def load_and_run(value):
    """A new `Kernel` knows only what is on disk."""
    out = torch.zeros(1, dtype=torch.int64)
    with event.install_recorder("numba:compile") as compiles:
        cpu.Kernel(writing, (value,))(1, out.data_ptr())
    return "compiled" if compiles.buffer else "cached", int(out)


def test_a_damaged_entry_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSWEEP_CACHE_DIR", str(tmp_path))
    assert [load_and_run(7), load_and_run(7)] == [("compiled", 7), ("cached", 7)]
    [entry] = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert load_and_run(7) == ("compiled", 7)


def test_an_unwritable_cache_is_a_warning(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("OPSWEEP_CACHE_DIR", str(file))
    with pytest.warns(UserWarning, match="OPSWEEP_CACHE_DIR"):
        assert load_and_run(8) == ("compiled", 8)
