"""Each experiment runs the real command and returns its findings."""

import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import psutil

import runner
from tests.selfcheck import mutants

CONF = Path(__file__).with_name("conf")
ROOT = CONF.parents[2]
COMPILED_PROBLEMS = 20
SLOWED = " ".join(
    f"op.variants.{variant}.impls.numba.call=null +op.variants.{variant}.impls.numba.setup=workloads.slower"
    for variant in ("plain", "by_feature", "generic")
)


@dataclass(frozen=True)
class Finding:
    claim: str
    measured: str
    holds: bool


@dataclass(frozen=True)
class Bench:
    device: str
    folder: Path
    jobs: int  # runs of `make regress` at once
    problems: Path | None  # a folder of KernelBench problems

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def command(self, name: str, *overrides: str) -> list[str]:
        place = [f"--config-dir={CONF}", f"device={self.device}", f"out={self.folder / name}"]
        return [sys.executable, "-m", "runner", *place, *overrides]

    def sweep(self, name: str, *overrides: str) -> pd.DataFrame:
        done = subprocess.run(self.command(name, *overrides), cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{name} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return runner.load(self.folder / name)


def twins(bench: Bench) -> Iterator[Finding]:
    sizes = "range(10000,2510000,5000)" if bench.on_gpu else "range(1000,101000,200)"
    for name, beside in (("quiet", contextlib.nullcontext()), ("beside a busy process", _busy_process())):
        with beside:
            rows = bench.sweep(f"twins_{name.split()[0]}", "op=twins", "timing=quick", f"shape.n={sizes}")
        winners, cases = int((rows["verdict"] == "winner").sum()), len(rows) // 2
        yield Finding(
            f"twins get a winner in at most 2%, {name}", f"{winners} of {cases}", winners <= 0.02 * cases
        )


def more_work(bench: Bench) -> Iterator[Finding]:
    extra, sizes = (
        (0.02, "range(40000000,80000000,2000000)") if bench.on_gpu else (0.1, "range(100000,600000,10000)")
    )
    rows = bench.sweep("more_work", "op=more_work", f"shape.extra={extra}", f"shape.n={sizes}")
    plain = rows[rows["impl"] == "plain"]
    found = int((plain["verdict"] == "winner").sum())
    yield Finding(
        f"{extra:.0%} more work is found 9 times in 10", f"{found} of {len(plain)}", found >= 0.9 * len(plain)
    )


def spin(bench: Bench) -> Iterator[Finding]:
    rows = bench.sweep("spin", "op=spin", "shape.us=200,1000,10000")
    errors = rows["time_us"] / _truth(rows) - 1
    measured = ", ".join(
        f"{error:+.2%} at {true:.0f} µs" for error, true in zip(errors, _truth(rows), strict=True)
    )
    yield Finding("a spin reads within 3%", measured, bool((errors.abs() <= 0.03).all()))


def profiler(bench: Bench) -> Iterator[Finding]:
    if not bench.on_gpu:
        return
    rows = bench.sweep("profiled", "op=profiled", "shape.kind=add,softmax,matmul", "shape.n=256,1024,4096")
    floor = json.loads((bench.folder / "profiled" / "run.json").read_text())["ceilings"][bench.device][
        "floor_us"
    ]
    # A GPU at its power limit changes speed from one pass to the next, which the second claim is free of.
    for claim, times in (
        ("time_us", rows["time_us"]),
        ("on the same calls, the clock", _truth(rows, "events_us")),
    ):
        gaps = times - _truth(rows)
        within = gaps.abs() <= 0.03 * _truth(rows) + floor
        measured = (
            f"{within.sum()} of {len(rows)}; {gaps.min():+.1f} to {gaps.max():+.1f} µs, floor {floor:.1f} µs"
        )
        yield Finding(f"{claim} is the profiler's within 3% and the floor", measured, bool(within.all()))


def throughput(bench: Bench) -> Iterator[Finding]:
    command = bench.command("throughput", "op=twins", "timing=quick", "shape.n=range(1,1001)")
    start, sizes = time.monotonic(), []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        rows = bench.folder / "throughput" / "rows.jsonl"
        while process.poll() is None:
            time.sleep(0.5)
            # From the first rows to the last, while the worker lives.
            if rows.exists() and rows.stat().st_size and len(family := _family_mb(process.pid)) > 1:
                sizes.append(sum(family))
    seconds = time.monotonic() - start
    yield Finding(
        "1000 tiny cases take at most 90 s", f"{seconds:.0f} s", seconds <= 90 and not process.returncode
    )
    fifth = max(1, len(sizes) // 5)
    early, late = statistics.median(sizes[:fifth]), statistics.median(sizes[-fifth:])
    yield Finding("memory stays flat over them", f"{early:.0f} MB, then {late:.0f} MB", late <= 1.05 * early)


def regress(bench: Bench) -> Iterator[Finding]:
    """Each trial is a new run, set against a baseline of which there is a new one for every ten trials."""
    place = (
        f"--config-dir={CONF} device={bench.device}"
        + " shape.num_logits=4194304 variant=plain" * bench.on_gpu
    )

    def make(target: str, trial: int, more: str = "") -> subprocess.CompletedProcess[str]:
        baseline = bench.folder / f"baseline_{trial // 10}.json"
        variables = [f"PYTHON={sys.executable}", f"BASELINE={baseline}", f"ARGS={place} {more}"]
        done = subprocess.run(["make", "-s", target, *variables], cwd=ROOT, capture_output=True, text=True)
        (bench.folder / f"{target}_{trial}.log").write_text(done.stdout + done.stderr)
        return done

    slowed = [trial % 3 == 2 for trial in range(30)]
    with ThreadPoolExecutor(bench.jobs) as pool:
        for done in pool.map(lambda trial: make("baseline", trial), range(0, 30, 10)):
            done.check_returncode()
        trials = list(pool.map(lambda trial: make("regress", trial, SLOWED * slowed[trial]), range(30)))
    passed = sum(not done.returncode for done, slow in zip(trials, slowed, strict=True) if not slow)
    caught = [
        re.search(r"FAILED.* slower", done.stdout) for done, slow in zip(trials, slowed, strict=True) if slow
    ]
    yield Finding("unchanged code passes 19 times in 20", f"{passed} of 20", passed >= 19)
    reports = "".join(done.stdout for done, slow in zip(trials, slowed, strict=True) if slow)
    rows = re.findall(r"numba .*? ([-+][\d.]+)% .* (\w+) *$", reports, re.MULTILINE)
    detail = f"{sum(verdict == 'slower' for _, verdict in rows)} of {len(rows)} rows"
    detail += f", which read {statistics.median([float(cost) for cost, _ in rows] or [0]):+.0f}%"
    failed = sum(map(bool, caught))
    yield Finding("25% slower fails 9 times in 10", f"{failed} of 10 ({detail})", failed >= 9)


def problems(bench: Bench) -> Iterator[Finding]:
    """A `faults.json` beside the problems may say which of the wrong candidates each one can show."""
    if not bench.problems:
        return
    listed = bench.problems / "faults.json"
    faults = json.loads(listed.read_bytes()) if listed.exists() else {}
    suite, files = bench.folder / "suite", sorted(bench.problems.glob("*.py"))
    (suite / "op").mkdir(parents=True)
    for file in files:
        mutants.write(file, suite / file.stem, [*mutants.RIGHT, *faults.get(file.stem, mutants.WRONG)])
        op = {"problem": str(file.absolute()), "candidates": f"{file.stem}/*.py"}
        (suite / "op" / f"{file.stem}.yaml").write_text(json.dumps(op))

    def judged(name: str, chosen: list[Path], *overrides: str) -> pd.DataFrame:
        ops = f"op={','.join(file.stem for file in chosen)}"
        command = bench.command(name, f"--config-dir={suite}", ops, "timing=quick", *overrides)
        subprocess.run(command, cwd=ROOT, capture_output=True)
        return runner.load(bench.folder / name)

    for dtype, share in (("float", 0), ("bfloat16", 0.03)):
        start = time.monotonic()
        rows = judged(f"problems_{dtype}", files, f"dtype={dtype}")
        seconds, is_ok = time.monotonic() - start, rows["status"] == "ok"
        right, wrong = is_ok[rows["impl"].isin(mutants.RIGHT)], is_ok[rows["impl"].isin(mutants.WRONG)]
        refused = f"{(~right).sum()} of {len(right)}"
        yield Finding(f"no right candidate is refused in {dtype}", refused, bool(right.all()))
        passed = f"{wrong.sum()} of {len(wrong)}"
        yield Finding(f"at most {share:.0%} of the wrong ones pass in {dtype}", passed, wrong.mean() <= share)
        yield Finding(
            f"{len(files)} problems take under 2 minutes in {dtype}", f"{seconds:.0f} s", seconds < 120
        )
    if bench.on_gpu:
        some = files[:: max(1, len(files) // COMPILED_PROBLEMS)]
        is_ok = judged("problems_compiled", some, "dtype=float,half", "impl=compiled")["status"] == "ok"
        yield Finding(
            "torch.compile passes in float and half", f"{is_ok.sum()} of {len(is_ok)}", bool(is_ok.all())
        )


EXPERIMENTS = {one.__name__: one for one in (twins, more_work, spin, profiler, throughput, regress, problems)}


def _truth(rows: pd.DataFrame, name: str = "true_us") -> "pd.Series[float]":
    return rows["metrics"].map(lambda metrics: float(json.loads(metrics)[name]))


@contextlib.contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _family_mb(parent: int) -> list[float]:
    """The resident memory of a process and of each of its children."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(parent)
        return [one.memory_info().rss / 1e6 for one in (process, *process.children())]
    return []
