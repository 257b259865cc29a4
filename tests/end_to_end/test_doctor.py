import re

import pytest
import torch

from tests.support.command import opsweep, write


def findings(outcome):
    """The state and the words of each finding by its name, with its fix."""
    lines = re.findall(r"(?m)^  (ok|missing|broken) +(\S+) +(.*(?:\n +fix: .*)?)", outcome.out)
    return {name: (state, message) for state, name, message in reversed(lines)}


def needing(*packages):
    impls = ", ".join(f"{name}: {{call: torch.neg, needs: {{packages: [{name}]}}}}" for name in packages)
    return f"inputs: [{{size: [8]}}]\nimpls: {{{impls}}}"


def test_doctor_tells_what_is_here_and_what_to_install(tmp_path, device):
    write(tmp_path, {"op/mine.yaml": needing("json", "no_such_peer")})
    done = opsweep(tmp_path, "doctor", "--config-dir", ".")
    found = findings(done)
    assert done.code == 0, done.out + done.err
    assert f"torch {torch.__version__.partition('+')[0]}" in found["libraries"][1]
    assert found[device][0] == found["Numba-CUDA" if device == "cuda" else "Numba"][0] == "ok"
    assert re.match(r"a copy at [\d.]+ GB/s, [\d.]+ TFLOP/s in float", found["ceilings"][1])
    assert found["json"] == ("ok", "for mine")
    assert found["no_such_peer"][0] == "missing"
    assert found["no_such_peer"][1].endswith("fix: pip install no_such_peer")
    if device == "cuda":
        assert re.match(r"\d+\.\d+", found["driver"][1])
    elif not torch.cuda.is_available():
        assert re.fullmatch(r"no GPU was found.*\n +fix: .*nvidia-smi.*", found["cuda"][1])
    assert not (tmp_path / "outputs").exists()


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    files = {
        "op/mine.yaml": needing("raises", "dies", "zlib"),
        "op/typo.yaml": "impls: [",
        "raises.py": "raise OSError('undefined symbol')",
        "dies.py": "import os; os.abort()",
        "device/cpu.yaml": "backend: runner.worker.devices.cpu.CpuDevice\n"
        "timer: runner.worker.timers.wall.WallTimer\nprobes: {compiler: raises.probe}",
        "device/odd.yaml": "timr: a.b",
        **{f"device/{name}.yaml": "name: none" for name in ("cuda", "opencl")},
        "a_file": "",
    }
    folder = write(tmp_path_factory.mktemp("doctor"), files)
    return opsweep(folder, "doctor", "--config-dir", ".", env={"OPSWEEP_CACHE_DIR": str(folder / "a_file")})


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("raises", "OSError: undefined symbol"),
        ("dies", "on importing it, the worker was killed by SIGABRT"),
        ("op=typo", "typo.yaml"),
        ("compiler", "undefined symbol"),
        ("odd", "did you mean 'timer'"),
        ("cache", "set OPSWEEP_CACHE_DIR"),
    ],
)
def test_what_is_broken_is_named_and_hides_nothing_else(sweep, name, words):
    found = findings(sweep)
    assert found[name][0] == "broken"
    assert words in found[name][1]
    assert found["zlib"][0] == "ok"
    assert sweep.code == 1
