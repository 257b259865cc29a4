"""The wall time of whole commands, which no run records."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from docs.figures import page
from docs.figures.lookup import Absent
from runner.system import cpu, machine

REPEATS = 5
# Each command's words, with the exit status that it should have.
COMMANDS = {"op=hbc dtype=half -m": 0, "list": 0, "--help": 0, "op=hbcc": 2}


def table() -> str:
    lines = []
    for words, status in COMMANDS.items():
        _, *seconds = (_wall_s(words, status) for _ in range(1 + REPEATS))  # the first may compile
        lines.append(
            {"Command": f"`python -m runner {words}`", "Wall time": f"{statistics.median(seconds):.2f} s"}
        )
    versions = {name: version for name, version in machine.versions().items() if name in ("python", "torch")}
    return page.markdown(lines, [page.origin(cpu.name(), versions, REPEATS)])


def _wall_s(words: str, status: int) -> float:
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, "-m", "runner", *words.split()], os.environ | {"PYTHONPATH": path}
    with tempfile.TemporaryDirectory() as folder:
        begun = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode != status:
            raise Absent(f"`{words}` ended with status {done.returncode}: {done.stderr.strip()}")
        return time.perf_counter() - begun
