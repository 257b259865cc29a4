import contextlib
import io
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import runner
from runner import cli
from runner.api.caller import CallersProcess
from runner.execution import launch
from runner.worker.ceilings import Ceilings
from runner.worker.service import Worker
from tests.support import ROOT

PROJECT = Path(__file__).with_name("projects") / "checks"
COMMAND = [sys.executable, "-m", "runner"]


def environment(**more):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""} | more


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def run(self):
        return (self.folder / "outputs" / "latest").resolve()

    @property
    def rows(self):
        assert self.run.exists(), self.err
        return runner.load(self.run)

    def row(self, impl, **where):
        rows = self.rows
        for column, value in {"impl": impl, **where}.items():
            rows = rows[rows[column] == value]
        assert len(rows) == 1, rows
        return rows.iloc[0]

    def assert_all_ok(self):
        assert self.rows.query("status != 'ok'")[["op", "dtype", "impl", "reason"]].values.tolist() == []
        assert self.code == 0, self.err

    def assert_refused(self, *words):
        assert self.code == 2, self.out + self.err
        assert len(self.err.splitlines()) == 1, self.err
        assert self.err.startswith("error: ")
        assert [word for word in words if word not in self.err] == [], self.err


def spawned(folder, *args, env=None, command=COMMAND[1:], **options):
    """Runs the command, or a script, in `folder`, in a process of its own."""
    done = subprocess.run(
        [sys.executable, *command, *map(str, args)], cwd=folder, env=environment(**env or {}),
        capture_output=True, text=True, timeout=600, **options,
    )  # fmt: skip
    return Outcome(done.returncode, done.stdout, done.stderr, Path(folder))


def opsweep(folder, *args, isolate=False, env=None):
    """Runs the command in this process. Unless it must `isolate` them, its cases are measured here too."""
    out, err, loaded = io.StringIO(), io.StringIO(), set(sys.modules)
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder):
        folders = []
        for name, value in {"PYTHONPATH": environment()["PYTHONPATH"], **(env or {})}.items():
            patch.setenv(name, value)
        patch.setenv("PYTHONDONTWRITEBYTECODE", "")

        def in_this_process(project, log):
            folders.extend(project.config_dirs)
            patch.setattr(sys, "path", project.search_path())
            patch.chdir(project.folder or ".")
            return Worker([(CallersProcess,)], Ceilings(stores=True))

        if not (isolate or env):  # libraries read their variables when they are imported
            patch.setattr(launch, "Supervisor", in_this_process)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = cli.main(list(map(str, args)))
    for name in sys.modules.keys() - loaded:  # another test's project may have modules of these names
        if (vars(sys.modules[name]).get("__file__") or "").startswith(tuple(folders)):
            del sys.modules[name]
    return Outcome(code, out.getvalue(), err.getvalue(), Path(folder))


def quickly(folder, *args, config=PROJECT, device="cpu", **options):
    return opsweep(folder, "--config-dir", config, "timing=quick", f"device={device}", *args, **options)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        )
    return folder


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
