import contextlib
import importlib.util
import itertools
import json
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import runner
from tests.support.command import COMMAND, Outcome, environment, wait_for
from tests.support.slurm import require

PROJECT = Path(__file__).with_name("projects") / "cluster"
COMMON = ["--config-dir", str(PROJECT), "timing=quick", "timing.iters=5", "out=run"]
LOGGED = [*COMMON, "op=logged", "shape.n=1,2"]


class Held(NamedTuple):
    worker: int
    job: int
    slurm_id: str


def require_submitit():
    require("" if importlib.util.find_spec("submitit") else "hydra-submitit-launcher")


@contextlib.contextmanager
def started(folder, *args, env=None):
    with subprocess.Popen(
        [*COMMAND, *args], cwd=folder, env=environment(**env or {}), stdout=subprocess.PIPE,
        stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:  # fmt: skip
        try:
            yield process
        finally:
            for hold in folder.glob("hold-*"):
                hold.unlink()
            process.kill()


def ended(process, folder):
    out, err = process.communicate(timeout=300)
    return Outcome(process.returncode, out, err, folder)


def held(hold):
    """Waits until a worker has come to the case that the file `hold` stops."""
    wait_for(lambda: hold.read_text().endswith("\n"))
    worker, job, slurm_id = hold.read_text().split()
    return Held(int(worker), int(job), slurm_id)


def stored(folder):
    """Every stored row, so that a duplicate shows."""
    rows = runner.load(folder / "run", repeats=True)
    return sorted(
        zip(rows["dtype"], (json.loads(shape)["n"] for shape in rows["shape"]), rows["status"], strict=True)
    )


def whole(*cases):
    return sorted((dtype, n, "ok") for dtype, n in cases for _ in ("first", "second"))


def record(folder):
    return json.loads((folder / "run" / "run.json").read_text())


def log(folder):
    return [line.split() for line in (folder / "log").read_text().splitlines()]


def assert_took_turns(folder, workers):
    """From each worker's first check to its last, no other was active."""
    times = {}
    for time, worker, *_ in log(folder):
        times.setdefault(worker, []).append(float(time))
    spans = sorted((min(its), max(its)) for its in times.values())
    assert len(spans) == workers
    assert all(one[1] < other[0] for one, other in itertools.pairwise(spans)), spans
