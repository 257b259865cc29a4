"""The experiments on the tuner."""

import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
import yaml

import runner
from ops.tuned import Tuned
from runner.core.space import Point, Space
from runner.tuning.contest import FINALISTS
from runner.tuning.search import Search
from tests.selfcheck.experiments import CONF, ROOT, Bench, Finding
from tests.support.landscapes import NAMES, Landscape

SEEDS = 20
EXAMPLES = ROOT / "examples"
KERNEL_TUNER_STRATEGIES, KERNEL_TUNER_TRIES = ("genetic_algorithm", "bayes_opt"), 60
SHAPES = "shape.rows=500,800,1200,1700", "shape.cols=1000,1500"


def search(bench: Bench) -> Iterator[Finding]:
    """Replays on recorded times, so no device plays a part."""
    if bench.on_gpu:
        return
    landscapes = {name: Landscape(name) for name in NAMES}
    cold = {name: [_replayed(one, seed) for seed in range(SEEDS)] for name, one in landscapes.items()}
    for tries, limit in ((50, 1.02), (100, 1.01)):
        each = [
            statistics.mean(min(list(costs.values())[:tries]) for costs in cold[name]) / landscapes[name].best
            for name in NAMES
        ]
        measured = (
            f"{(mean := statistics.mean(each)) - 1:.1%} ({', '.join(f'{one - 1:.1%}' for one in each)})"
        )
        yield Finding(f"{tries} tries come within {limit - 1:.0%} of the best", measured, mean <= limit)
    warm = [
        (landscapes[later], _replayed(landscapes[later], seed, sorted(costs, key=costs.get)[:FINALISTS]))
        for earlier, later in itertools.permutations(name for name in NAMES if "matmul" in name)
        for seed, costs in enumerate(cold[earlier])
    ]
    count = statistics.mean(len(costs) for _, costs in warm)
    gap = statistics.mean(min(costs.values()) / landscape.best for landscape, costs in warm) - 1
    measured = f"{count:.0f} of 100 tries, to within {gap:.1%} of the best"
    yield Finding("a very different second shape takes under half the tries", measured, count < 50)


def tune(bench: Bench) -> Iterator[Finding]:
    yield from _triton(bench) if bench.on_gpu else itertools.chain(_numba(bench), _shapes(bench))


def kernel_tuner(bench: Bench) -> Iterator[Finding]:
    """Whole commands from cold caches. Kernel Tuner is given no answer to check, which is its default."""
    if not (bench.on_gpu and importlib.util.find_spec("kernel_tuner")):
        return
    [entry], ours_s = _tuned(bench, "conv3x3", "op=conv3x3", f"budget={KERNEL_TUNER_TRIES}")
    theirs = {}
    for strategy in KERNEL_TUNER_STRATEGIES:
        words = CONF / "in_kernel_tuner.py", EXAMPLES, strategy, str(KERNEL_TUNER_TRIES)
        start, cache = time.monotonic(), {"CUPY_CACHE_DIR": str(bench.folder / f"{strategy}_cache")}
        printed = subprocess.check_output([sys.executable, *words], env=os.environ | cache)
        theirs[strategy] = json.loads(printed.splitlines()[-1]), time.monotonic() - start
    configs = [entry["params"], *(config for config, _ in theirs.values())]
    ours_us, *times = _side_by_side(bench, "conv3x3", "cuda_c", configs)
    for (strategy, (_, seconds)), theirs_us in zip(theirs.items(), times, strict=True):
        yield Finding(
            f"{KERNEL_TUNER_TRIES} tries come within 2% of Kernel Tuner's {strategy}",
            f"{ours_us:.1f} µs in {ours_s:.0f} s, against {theirs_us:.1f} µs in {seconds:.0f} s",
            ours_us <= 1.02 * theirs_us,
        )


EXPERIMENTS = {one.__name__: one for one in (search, tune, kernel_tuner)}


def _numba(bench: Bench) -> Iterator[Finding]:
    """Both are whole commands, with their imports and their compiling."""
    op = yaml.safe_load((CONF / "op" / "blocked.yaml").read_bytes())
    loop = f"blocked.plain_loop({op['shapes']['n']}, {op['impls']['numba']['params']}, 7)"
    start, script = time.monotonic(), f"import blocked, json; print(json.dumps({loop}))"
    times = json.loads(
        subprocess.run([sys.executable, "-c", script], cwd=CONF, capture_output=True, check=True).stdout
    )
    loop_s = time.monotonic() - start
    [entry], seconds = _tuned(bench, "blocked", "op=blocked", "budget=60")
    gap = times[str(list(entry["params"].values()))] / min(times.values()) - 1
    measured = f"{seconds:.1f} s against {loop_s:.1f} s; by the loop's times its winner is within {gap:.0%}"
    yield Finding(
        f"60 tries take less than 7 calls of each of {len(times)} configs", measured, seconds < loop_s
    )


def _shapes(bench: Bench) -> Iterator[Finding]:
    """The C example on eight shapes, in one command and in one for each."""
    together, seconds = _tuned(bench, "shapes", "op=transpose", "threads=1", *SHAPES)
    alone = [
        _tuned(
            bench,
            f"shape_{n}",
            "op=transpose",
            "threads=1",
            *(f"shape.{k}={v}" for k, v in one["shape"].items()),
        )
        for n, one in enumerate(together)
    ]
    tries, apart_s = sum(one["tries"] for one in together), sum(taken for _, taken in alone)
    gains = [
        statistics.geometric_mean(one["gain_over_baseline"] for one in its)
        for its in (together, (one for [one], _ in alone))
    ]
    measured = f"{tries} tries and {seconds:.0f} s, against {100 * len(alone)} and {apart_s:.0f} s; "
    measured += "the winners are {:.2f}x and {:.2f}x torch".format(*gains)
    yield Finding(
        f"{len(alone)} shapes take under half as long together as apart", measured, seconds < apart_s / 2
    )

    table, cpu = Tuned(bench.folder / "shapes" / "tuned.json"), torch.device("cpu")
    each_us = (
        min(timeit.repeat(lambda: table.nearest(cpu, torch.float, rows=640, cols=999), number=10**5)) * 10
    )
    yield Finding("a repeated lookup takes under 1 µs", f"{each_us:.2f} µs", each_us < 1)


def _triton(bench: Bench) -> Iterator[Finding]:
    [short], seconds = _tuned(bench, "matmul", "op=matmul")
    yield Finding("a Triton product is tuned in under 90 s", f"{seconds:.0f} s", seconds < 90)
    times = runner.load(bench.folder / "matmul").set_index("impl")["time_us"]
    measured = f"{short['time_us']:.1f} µs against {times['autotuned']:.1f} µs"
    yield Finding("it is no slower than triton.autotune's", measured, short["time_us"] <= times["autotuned"])
    [long], _ = _tuned(bench, "matmul_long", "op=matmul", "budget=1000", "seed=1")
    short_us, long_us = _side_by_side(bench, "matmul", "triton", [short["params"], long["params"]])
    measured = f"{short_us:.1f} µs against {long_us:.1f} µs"
    yield Finding("it is within 3% of what ten times the tries find", measured, short_us <= 1.03 * long_us)


def _side_by_side(bench: Bench, op: str, impl: str, configs: list[dict[str, int]]) -> list[float]:
    """Their times in the paired rounds of one ordinary run."""
    names = list(configs[0])
    rule = f"[{', '.join(names)}] in {[[config[name] for name in names] for config in configs]}"
    overrides = f"op={op}", f"impl={impl}", f"op.impls.{impl}.where=['{rule}']"
    rows = bench.sweep(f"{op}_winners", f"--config-dir={EXAMPLES}", *overrides).query("impl == @impl")
    found = pd.DataFrame(map(json.loads, rows["params"])).assign(time_us=rows["time_us"].to_numpy())
    return pd.DataFrame(configs).merge(found, how="left", validate="m:1")["time_us"].tolist()


def _tuned(bench: Bench, name: str, *overrides: str) -> tuple[list[dict[str, Any]], float]:
    """The entries, and the seconds of the whole command, with no kernel in any cache."""
    caches = {
        variable: str(bench.folder / f"{name}_cache")
        for variable in ("OPSWEEP_CACHE_DIR", "TRITON_CACHE_DIR")
    }
    command = bench.command(name, f"--config-dir={EXAMPLES}", *overrides)
    command.insert(command.index("runner") + 1, "tune")
    start = time.monotonic()
    subprocess.run(command, cwd=ROOT, env=os.environ | caches, capture_output=True, check=True)
    return Tuned(bench.folder / name / "tuned.json").entries, time.monotonic() - start


def _replayed(landscape: Landscape, seed: int, winners: list[Point] = ()) -> dict[Point, float]:
    space = Space(landscape.params, (landscape.allows,))
    searching = Search(space, {}, 100, seed, winners=winners)
    while points := searching.ask():
        searching.tell(points[0], landscape.time(**space.config(points[0])))
    return searching.costs
