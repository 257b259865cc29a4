import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
HELPER = "from ops.backend.layout import helper\n\n@helper\ndef answer():\n    return {}\n"
KERNELS = """
import sys
from typing import NamedTuple

import torch
from numba.core import event

from helpers import answer
from ops.backend import cpu
from ops.backend.layout import Definition, Pointer, record

class Task(NamedTuple):
    out: Pointer

def define(offset):
    def on_cpu(task, part, parts):
        task.out[0] = answer() + offset

    def on_cuda(task):
        task.out[0] = answer() + offset

    return Definition(on_cpu if sys.argv[1] == "cpu" else on_cuda, [record(Task, out=torch.int64)])

with event.install_recorder("numba:compile") as compiles:
    if sys.argv[1] == "cpu":
        out, results = torch.zeros(1, dtype=torch.int64), []
        for offset in (0, 100):
            cpu.kernel(define)(offset)(1, out.data_ptr())
            results.append(int(out))
        print("compiled" if compiles.buffer else "cached", *results)
    else:
        from ops.backend import cuda
        from ops.backend.codegen import cuda_compile

        calls, real = [], cuda_compile.compile_kernel
        cuda_compile.compile_kernel = lambda *args: calls.append(args) or real(*args)
        cubin = cuda.kernel(32)(define)(0).cubin((9, 0))
        print("compiled" if calls else "cached", hash(int.from_bytes(cubin)))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)

    def run(target, answer, cache=tmp_path / "cache"):
        (tmp_path / "helpers.py").write_text(HELPER.format(answer))
        path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        env = os.environ | {"OPSWEEP_CACHE_DIR": str(cache), "PYTHONPATH": path}
        done = subprocess.run(
            [sys.executable, "kernels.py", target], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split(), done.stderr

    return run


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_second_process_hits_and_an_edited_helper_misses(run, target):
    if target == "cuda":
        pytest.importorskip("numba_cuda")
    first, second, edited = (run(target, answer)[0] for answer in (1, 1, 22))
    assert (first[0], second[0], edited[0]) == ("compiled", "cached", "compiled")
    assert first[1:] == second[1:] != edited[1:]
    assert target == "cuda" or (second[1:], edited[1:]) == (["1", "101"], ["22", "122"])


def test_a_damaged_entry_is_compiled_again(run, tmp_path):
    run("cpu", 1)
    for entry in (tmp_path / "cache" / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert run("cpu", 1)[0] == ["compiled", "1", "101"]


def test_an_unwritable_cache_is_a_warning(run, tmp_path):
    printed, warned = run("cpu", 1, cache=tmp_path / "kernels.py")
    assert printed == ["compiled", "1", "101"]
    assert "OPSWEEP_CACHE_DIR" in warned
