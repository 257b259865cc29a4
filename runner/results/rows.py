"""Turns what the worker found into rows. docs/results.md describes the columns."""

import json
import math
import platform
import statistics
from collections.abc import Collection
from typing import Any

from runner import stats
from runner.config.schema import as_list
from runner.config.shapes import as_json
from runner.protocol import Failure, Finished, Replaced, Timed
from runner.spec import CaseSpec, Impl

Row = dict[str, Any]

KEY = ("op", "variant", "shape", "dtype", "device", "impl", "params")
# The rows of one case agree in these.
CASE = ("op", "variant", "shape", "dtype", "device", "settings")
FIGURES = (
    "time_us", "ci_low_us", "ci_high_us", "mean_us", "call_us", "samples", "speedup", "speedup_low",
    "speedup_high", "gb_per_s", "tflop_per_s", "roof_fraction", "max_error", "peak_bytes",
)  # fmt: skip
COLUMNS = (
    *KEY, "status", "reason", *FIGURES, "metrics", "notes", "verdict", "baseline", "stopped", "label",
    "settings", "machine", "hardware", "matrix", "manual_code", "profile",
)  # fmt: skip
NOT_FAILED = ("ok", "skipped")
NOTE_SEPARATOR = "; "


def identity(case: CaseSpec, impl: Impl) -> Row:
    own = {
        f"impl.{name}" if name in case.settings else name: value for name, value in impl.call.params.items()
    }
    return {
        "op": case.op,
        "variant": case.variant,
        "shape": as_json(case.shape),
        "dtype": case.dtype.name,
        "device": case.device.name,
        "impl": impl.name,
        "params": as_json(own | case.settings),
        "repeat": case.repeat,
    }


def key_of(row: Row) -> tuple[Any, ...]:
    """What `resume` matches."""
    return (*(row[column] for column in KEY), row["repeat"])


def standing(row: Row) -> tuple[bool, float]:
    """The least is a case's fastest impl."""
    return row["verdict"] == "yardstick", row["time_us"]


def of_case(
    case: CaseSpec, failures: list[Failure], finished: Finished, replaced: Collection[Replaced], hardware: str
) -> list[Row]:
    """One row for each impl, in the order of the op's file."""
    found: dict[int, Row] = {one.index: {"status": one.status, "reason": one.reason} for one in failures}
    if timed := finished.timed:
        baseline = next((one for one in timed if case.impls[one.index].name == case.baseline), timed[0])
        rivals = {one.index: one.work_s for one in timed if not case.impls[one.index].yardstick}
        judged = stats.verdicts(list(rivals.values()), case.device.tie_below) if rivals else []
        verdicts = dict(zip(rivals, judged, strict=True))
        for one in timed:
            verdict = verdicts.get(one.index, "yardstick")
            found[one.index] = _figures(case, one, baseline, finished.ceilings) | {"verdict": verdict}
    for index, row in found.items():
        row["manual_code"] = " ".join(sorted(one.file for one in replaced if one.index == index))

    blank = dict.fromkeys(COLUMNS, "") | dict.fromkeys(FIGURES) | {"metrics": "{}"}
    shared = {"settings": as_json(case.settings), "machine": platform.node(), "hardware": hardware}
    shared["matrix"] = json.dumps(case.matrix) if case.matrix else ""
    return [
        blank | identity(case, impl) | shared | {"label": impl.label} | found[index]
        for index, impl in enumerate(case.impls)
    ]


def _figures(case: CaseSpec, timed: Timed, baseline: Timed, ceilings: dict[str, float]) -> Row:
    seconds, low, high = stats.median_interval(timed.work_s)
    speedup = stats.ratio(baseline.work_s, timed.work_s)
    gb_per_s = timed.bytes / seconds / 1e9 if timed.bytes else None
    tflop_per_s = timed.flops / seconds / 1e12 if timed.flops else None
    of_copy = (gb_per_s or 0) / ceilings.get("copy_gb_per_s", math.inf)
    of_matrix = (tflop_per_s or 0) / ceilings.get("tflop_per_s", math.inf)

    metrics = {
        name: value["per_second"] / seconds if isinstance(value, dict) and "per_second" in value else value
        for name, value in timed.metrics.items()
    }
    notes = [*map(str, as_list(metrics.pop("notes", []))), *timed.notes]
    if of_copy > 1:
        warm = case.settings["cache"] == "hot" and (timed.bytes or 0) < 2 * ceilings["cache_bytes"]
        cause = (
            "the data stays in cache" if warm else "it mostly reads, or it moves fewer bytes than are counted"
        )
        notes.append(f"faster than a copy from memory: {cause}")
    if of_matrix > 1:
        notes.append(
            "faster than a dense matrix product: it does fewer FLOPs than are counted, or cheaper ones"
        )
    if len(timed.work_s) < stats.FEWEST_ROUNDS:
        notes.append("too few rounds for an interval or a winner")
    elif timed.stopped == "budget" and not stats.is_tight(timed.work_s, case.timing.precision):
        notes.append(f"noisy: the time is not known to within {case.timing.precision * 100:g}%")
    if stats.drifted(timed.work_s):
        notes.append("the time drifted while it was measured")

    return {
        "status": "ok",
        "time_us": seconds * 1e6,
        "ci_low_us": low * 1e6,
        "ci_high_us": high * 1e6,
        "mean_us": statistics.fmean(timed.work_s) * 1e6,
        "call_us": statistics.median(timed.call_s) * 1e6,
        "samples": len(timed.work_s),
        "speedup": speedup.value,
        "speedup_low": speedup.low,
        "speedup_high": speedup.high,
        "gb_per_s": gb_per_s,
        "tflop_per_s": tflop_per_s,
        "roof_fraction": max(of_copy, of_matrix) or None,
        "max_error": timed.max_error,
        "peak_bytes": timed.peak_bytes,
        "metrics": json.dumps(metrics),
        "notes": NOTE_SEPARATOR.join(notes),
        "baseline": case.impls[baseline.index].label,
        "stopped": timed.stopped,
        "profile": json.dumps(timed.profile) if timed.profile else "",
        "raw_us": [round(sample * 1e6, 3) for sample in timed.work_s],
        "raw_call_us": [round(sample * 1e6, 3) for sample in timed.call_s],
    }
