"""Runs that are stored without being measured, so that their figures are known."""

import json

import pytest

from runner.core.rows import COLUMNS, FIGURES
from runner.results import codec
from runner.results.store import Run
from tests.support.command import opsweep

HARDWARE = {"cpu": "Some CPU, 2 cores", "cuda": "NVIDIA H100 80GB HBM3"}
CEILINGS = {
    "cpu, 2 threads": {"copy_gb_per_s": 40, "floor_us": 3, "cache_bytes": 2**25, "half_tflop_per_s": 0.2},
    "cuda": {"copy_gb_per_s": 3050, "floor_us": 3.8, "cache_bytes": 50 * 2**20, "half_tflop_per_s": 780},
}
PROFILE = json.dumps(
    {
        "trace": "traces/one.json",
        "of": "kernels",
        "total_us": 8.0,
        "top": [
            {"name": "void kernel<" + "at::native::Functor<c10::Half>," * 16 + ">", "calls": 2, "us": 6.0},
            {"name": "[bold]fill", "calls": 1, "us": 2.0},
        ],
    }
)
# Names and messages that mean something to HTML, Markdown, rich, matplotlib, a terminal or a spreadsheet.
AWKWARD = (
    "<u>x</u>", '"><img src=x>', '" onclick="', "</script>", "&amp;", "{{ 7 }}", "a|b", "*a* _b_ `c` ~~d~~",
    "[a](b)", "# a", "1. a", "[/red] :cat:", r"$\frac$", "日本語", "a\x1b[2Jb",
    "=1+1", "+a", "- a", "@a", " =a", "'=a", "a\r=b", "a\nb",
)  # fmt: skip


def case(times, shape, device="cpu", **columns):
    """`times` has microseconds, or a status and a reason, by impl. The first is the baseline."""
    settings = json.dumps({"cache": "hot" if device == "cpu" else "cold", "threads": 2})
    shared = dict.fromkeys(COLUMNS, "") | dict.fromkeys(FIGURES)
    del shared["profile"]  # older runs lack it
    shared |= {"op": "scale", "variant": "default", "shape": json.dumps(shape), "dtype": "half", "repeat": 0}
    shared |= {"device": device, "params": settings, "settings": settings, "metrics": "{}"}
    shared |= {"machine": "node1", "hardware": HARDWARE[device]}
    timed = {impl: time for impl, time in times.items() if not isinstance(time, tuple)}
    moved = 8 * next((value for value in shape.values() if isinstance(value, int)), 1)

    rows = []
    for impl, time in times.items():
        row = shared | {"impl": impl, "label": impl}
        if impl not in timed:
            rows.append(row | {"status": time[0], "reason": time[1]} | columns)
            continue
        baseline = next(iter(timed))
        speedup = timed[baseline] / time
        row |= {"status": "ok", "time_us": time, "ci_low_us": time * 0.99, "ci_high_us": time * 1.01}
        row |= {"mean_us": time, "call_us": time + 9 * (device != "cpu"), "samples": 60, "baseline": baseline}
        row |= {"speedup": speedup, "speedup_low": speedup * 0.95, "speedup_high": speedup * 1.05}
        row |= {"gb_per_s": moved / time / 1e3, "tflop_per_s": moved / time / 2e6, "roof_fraction": 0.5}
        row |= {"verdict": "winner" if time == min(timed.values()) else "slower", "max_error": 0}
        rows.append(row | {"peak_bytes": moved * len(impl)} | columns)
    return rows


def stored(folder, *cases, **record):
    run = Run.create(str(folder))
    machine = {"name": "node1", "system": "Linux", "devices": HARDWARE}
    usual = {"command": ["op=scale", "dtype=half"], "started": "2026-01-02T03:04:05+0000", "machine": machine}
    run.save_record(
        usual | {"git_commit": "abcdef01" * 5, "versions": {"torch": "2.13"}, "ceilings": CEILINGS} | record
    )
    run.append([codec.decode(row) for rows in cases for row in rows])
    return run.folder


@pytest.fixture
def report(tmp_path):
    return lambda *args: opsweep(tmp_path, "report", *args)
