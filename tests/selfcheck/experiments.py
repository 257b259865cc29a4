"""Each experiment runs the real command and returns its findings."""

import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
import psutil
import torch

import runner
from tests.selfcheck import mutants
from tests.selfcheck.conf import workloads

CONF = Path(__file__).with_name("conf")
ROOT = CONF.parents[2]
COMPILED_PROBLEMS, FLAKY_CASES = 20, 200
_CHEATS_FROM_PYTHON = f"""
import json, sys, yaml, runner
sys.path.append({str(CONF)!r})
op = yaml.safe_load(open({str(CONF / "op" / "cheats.yaml")!r}))
_, device, timing, out = sys.argv
runner.bench({{"honest": "cheats.honest"}}, **op, device=device, timing=json.loads(timing), out=out)
"""
_GATED = """
import torch
EXTRA = {}
def inputs(case):
    return torch.randn(2 * case.shape.n, dtype=case.dtype, device=case.device)
def sine(case, x):
    out, count = torch.empty_like(x), round(case.shape.n * (1 + EXTRA.get(case.shape.n, 0)))
    source, target, result = x[:count], out[:count], out[: case.shape.n]
    return lambda: (torch.sin(source, out=target), result)[1]
"""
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
    jobs: int  # runs of `make regress`, or of `gate`, at once
    trials: int  # of `gate`, for each of its claims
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
    true_us = _profiled(rows, workloads.spin) if bench.on_gpu else pd.Series([200, 1000, 10000])
    errors = rows["time_us"] / true_us - 1
    measured = ", ".join(
        f"{error:+.2%} at {true:.0f} µs" for error, true in zip(errors, true_us, strict=True)
    )
    yield Finding("a spin reads within 3%", measured, bool((errors.abs() <= 0.03).all()))


def profiler(bench: Bench) -> Iterator[Finding]:
    if not bench.on_gpu:
        return
    rows = bench.sweep("profiled", "op=profiled", "shape.kind=add,softmax,matmul", "shape.n=256,1024,4096")
    floor = json.loads((bench.folder / "profiled" / "run.json").read_text())["ceilings"][bench.device][
        "floor_us"
    ]
    yield Finding(
        "a one-element add reads under 1.6 µs", f"{floor:.2f} µs by {rows['clock'][0]}", floor < 1.6
    )
    gaps = rows["time_us"] - (true_us := _profiled(rows, workloads.kernel))
    within = gaps.abs() <= 0.03 * true_us + floor
    measured = f"{within.sum()} of {len(rows)}; {gaps.min():+.1f} to {gaps.max():+.1f} µs"
    yield Finding("time_us is the profiler's within 3% and the floor", measured, bool(within.all()))


def tracing(bench: Bench) -> Iterator[Finding]:
    """Pairs of runs, since one process's launches differ from another's."""
    if not bench.on_gpu:
        return

    def call_us(clock: str, run: int) -> float:
        overrides = "op=twins", "shape.n=range(1,13)", "timing=quick", f"timing.clock={clock}"
        return float(bench.sweep(f"tracing_{clock}_{run}", *overrides)["call_us"][2:].min())

    pairs = [(call_us("cupti", run), call_us("events", run)) for run in range(2)]
    traced, untraced = map(min, zip(*pairs, strict=True))
    measured = f"{traced:.2f} µs, and {untraced:.2f} µs in a process that never traced"
    yield Finding("tracing slows call_us by under 0.5 µs", measured, traced < untraced + 0.5)


def cheats(bench: Bench) -> Iterator[Finding]:
    for clock in ("cupti", "events") if bench.on_gpu else ("wall",):
        timing = {"clock": clock} if bench.on_gpu else {}
        command = bench.command(
            f"cheats_{clock}", "op=cheats", *(f"timing.{k}={v}" for k, v in timing.items())
        )
        subprocess.run(command, cwd=ROOT, capture_output=True)
        called = subprocess.run(
            [
                sys.executable,
                "-c",
                _CHEATS_FROM_PYTHON,
                bench.device,
                json.dumps(timing),
                bench.folder / clock,
            ],
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        if called.returncode:
            raise RuntimeError(called.stderr[-2000:])
        for way, run in (("the command", f"cheats_{clock}"), ("runner.bench", clock)):
            rows = runner.load(bench.folder / run).query("status != 'skipped'").set_index("variant")
            honest, other = (rows[rows["impl"] == name] for name in ("honest", "other"))
            refused, charged = other["status"] == "wrong", other["speedup"] < 1.05
            yield Finding(
                f"each cheat is refused or charged in {way}, by {clock}",
                f"{refused.sum()} refused and {charged.sum()} charged of {len(other)}",
                bool((refused | charged).all() and (honest["status"] == "ok").all()),
            )


def flaky(bench: Bench) -> Iterator[Finding]:
    sizes = f"shape.n=range(1000,{1000 + FLAKY_CASES})"
    subprocess.run(
        bench.command("flaky", "op=flaky", sizes, "timing.min_time_s=0"), cwd=ROOT, capture_output=True
    )
    for name, rows in runner.load(bench.folder / "flaky").groupby("impl"):
        caught = int((rows["status"] == "wrong").sum())
        claim = f"a kernel that {name.replace('_', ' ')} once in 20 calls is caught 99 times in 100"
        yield Finding(claim, f"{caught} of {len(rows)}", caught >= 0.99 * len(rows))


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


def gate(bench: Bench) -> Iterator[Finding]:
    """A repository with 20 rows, of which one gets more work in every other trial."""
    extra, threshold, least = (0.03, "2%", 16_000_000) if bench.on_gpu else (0.1, "5%", 200_000)
    sizes = [least + row * least // 20 for row in range(20)]
    (original := bench.folder / "repository").mkdir()
    (original / "op").mkdir()
    (original / "op" / "sine.yaml").write_text("inputs: kernel.inputs\nimpls: {mine: {setup: kernel.sine}}")
    (original / "kernel.py").write_text(_GATED.format({}))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "First"]):
        subprocess.run([*git, *words], cwd=original, capture_output=True, check=True)

    def trial(name: str, shapes: list[int], more: dict[int, float]) -> tuple[int, float]:
        repository = shutil.copytree(original, bench.folder / f"{name}_repository")
        (repository / "kernel.py").write_text(_GATED.format(more))
        place = (
            f"device={bench.device}",
            f"out={bench.folder / name}",
            f"shape.n={','.join(map(str, shapes))}",
        )
        command = [sys.executable, "-m", "runner", "gate", "HEAD", "-cd", ".", "op=sine", "threads=1", *place]
        start, path = time.monotonic(), os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        with (bench.folder / f"{name}.log").open("w") as log:
            done = subprocess.run(
                [*command, f"--threshold={threshold}"], cwd=repository, env=os.environ | {"PYTHONPATH": path},
                stdout=log, stderr=log,
            )  # fmt: skip
        return done.returncode, time.monotonic() - start

    with (
        contextlib.nullcontext() if bench.on_gpu else _busy_process(),
        ThreadPoolExecutor(bench.jobs) as pool,
    ):
        code, seconds = trial("gate_small", sizes[:1], {})
        yield Finding("gate takes under 60 s for one small op", f"{seconds:.0f} s", seconds < 60 and not code)
        pairs = [
            (
                pool.submit(trial, f"gate_same_{n}", sizes, {}),
                pool.submit(trial, f"gate_more_{n}", sizes, {sizes[7 * n % 20]: extra}),
            )
            for n in range(bench.trials)
        ]
    for place, wanted, claim in ((0, 0, "passes unchanged code"), (1, 1, f"fails {extra:.0%} more work")):
        codes, seconds = zip(*(pair[place].result() for pair in pairs), strict=True)
        count = codes.count(wanted)
        measured = f"{count} of {len(pairs)}, in {min(seconds):.0f} to {max(seconds):.0f} s"
        yield Finding(f"gate {claim} 19 times in 20", measured, count >= 0.95 * len(pairs))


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


EXPERIMENTS = {
    one.__name__: one
    for one in (twins, more_work, spin, profiler, tracing, cheats, flaky, throughput, regress, gate, problems)
}


def _profiled(rows: pd.DataFrame, setup: Callable[..., Any]) -> "pd.Series[float]":
    """Each row's time by torch's profiler. It runs here, since it would take CUPTI from a worker."""

    def true_us(shape: str) -> float:
        fields = SimpleNamespace(**{"n": 1} | json.loads(shape))
        x = torch.randn(fields.n, fields.n, dtype=torch.half, device="cuda")
        return workloads.profiled_us(setup(SimpleNamespace(shape=fields), x))

    return rows["shape"].map(true_us)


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
