"""How well the steps of examples/steps.py are captured, replayed and predicted."""

import importlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from docs.figures import page
from docs.figures.lookup import Absent
from runner.core.rows import NOT_FAILED
from runner.report.text import duration, times_as_fast
from runner.results import prediction, runs
from runner.system import allocator

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = ("llama_inference", "llama_training", "convnext_inference", "convnext_training")
REPEATS, PAIRS = {"cpu": 3, "cuda": 1}, 15


class Figures(NamedTuple):
    step_us: float
    capture_s: float
    captured: float
    replayed_over_profiled: float
    predicted_gain: float


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def table() -> str:
    lines, origins, count = [], set(), REPEATS[device()]
    for step in STEPS:
        repeats = [_measured(step, with_probes=not repeat) for repeat in range(count)]
        results, each = repeats[0][0], [figures for _, figures in repeats]
        found = Figures(*map(statistics.median, zip(*each, strict=True)))
        ratios = [one.replayed_over_profiled for one in each]
        span = f" ({min(ratios):.2f} to {max(ratios):.2f})" * (count > 1)
        failed = sum(row["status"] not in NOT_FAILED for one, _ in repeats for row in one.rows)
        is_converted = step.startswith("convnext")
        lines.append(
            {
                "Step": f"`{step}`",
                "Its time": duration(found.step_us),
                "Capturing took": f"{found.capture_s:.0f} s",
                "Captured": f"{found.captured:.1f}%",
                "Failed rows": f"{failed} of {sum(len(one.rows) for one, _ in repeats)}",
                "Replayed over profiled": f"{found.replayed_over_profiled:.2f}{span}",
                "`convert_`, predicted": times_as_fast(found.predicted_gain) * is_converted,
                "`convert_`, measured": times_as_fast(_gain(step.endswith("training")))
                if is_converted
                else "",
            }
        )
        origins.add(
            page.origin(results.rows[0]["hardware"], {"torch": results.record["versions"]["torch"]}, count)
        )
    return page.markdown(lines, sorted(origins))


def _measured(step: str, with_probes: bool) -> tuple[runs.Results, Figures]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, run, begun = f"{scratch}/captured", f"{scratch}/run", time.perf_counter()
        printed = _command("capture", f"steps.{step}", "--out", folder)
        seconds, probes = time.perf_counter() - begun, f"+op.probes={json.dumps(with_probes)}"
        _command("--config-dir", folder, "sweep=captured", "timing=quick", probes, f"out={run}")
        (found,) = prediction.of_rows((results := runs.read(run)).rows)
    whole, ours = found.step["time_us"], found.step_us(sum(case.with_impl("opsweep") for case in found.cases))
    # The profiler's are the kernels' times, also where a step is bound by the host and is predicted by calls.
    of_torch = (row for row in results.rows if row["impl"] == "torch" and row["status"] == "ok")
    replayed_us = sum(row["time_us"] * row["step"]["count"] for row in of_torch)
    share = float(re.findall(r"with ([\d.]+)% of the operators' time", printed)[0])
    return results, Figures(whole, seconds, share, replayed_us / found.profiled_us, whole / ours)


def _command(*words: str) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "runner", *words], cwd=EXAMPLES, capture_output=True, text=True
    )
    if done.returncode > 1:
        raise Absent(f"`{' '.join(words)}` ended with status {done.returncode}: {done.stderr.strip()}")
    return done.stdout


def _gain(training: bool) -> float:
    """The two models take turns, under the allocator's policy of a worker."""
    import torch

    allocator.keep_freed_memory()
    sys.path.append(str(EXAMPLES))
    steps = importlib.import_module("steps")
    both = [steps.step(make, training) for make in (steps.convnext, steps.converted_convnext)]

    def seconds(step: Callable[[], torch.Tensor]) -> float:
        start = time.perf_counter()
        step().sum().item()
        return time.perf_counter() - start

    return statistics.median([seconds(both[0]) / seconds(both[1]) for _ in range(2 + PAIRS)][2:])
