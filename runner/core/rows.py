"""A row is one impl on one case. docs/results.md describes the columns.

Values keep their types here. They become text only in `results.codec`, on their way to a file or a DataFrame.
"""

import functools
import json
import math
import os
import platform
import statistics
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar

from runner.core import stats
from runner.core.case import Case, Impl
from runner.core.outcome import Failure, Finished, Mark, Timed

Row = dict[str, Any]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

KEY = ("op", "variant", "shape", "dtype", "device", "impl", "params")
FIGURES = (
    "time_us", "ci_low_us", "ci_high_us", "mean_us", "call_us", "samples", "speedup", "speedup_low",
    "speedup_high", "gb_per_s", "tflop_per_s", "roof_fraction", "max_error", "peak_bytes", "kernels",
)  # fmt: skip
COLUMNS = (
    *KEY, "status", "reason", *FIGURES, "metrics", "notes", "verdict", "baseline", "stopped", "label",
    "settings", "machine", "hardware", "matrix", "manual_code", "profile", "clock", "work", "code",
    "function", "step",
)  # fmt: skip
# The columns that hold neither text nor a figure.
MAPPINGS = ("shape", "params", "settings", "metrics", "profile", "step", "each_repeat")
LISTS = ("notes", "matrix", "manual_code")
NOT_FAILED = ("ok", "skipped")
STATUSES = (*NOT_FAILED, "wrong", "error", "oom", "timeout", "crash")

as_json = json.JSONEncoder(sort_keys=True, default=str).encode  # one spelling for equal fields in any order


class StoredMapping(dict[str, Any]):
    """A mapping that was read from a file. Many rows share it, so it is never changed and spelt only once."""

    @functools.cached_property
    def spelling(self) -> str:
        return as_json(self)


def blank(columns: Iterable[str] = COLUMNS) -> Row:
    return {
        name: {} if name in MAPPINGS else [] if name in LISTS else None if name in FIGURES else ""
        for name in columns
    }


def identity(case: Case, impl: Impl) -> Row:
    own = {
        f"impl.{name}" if name in case.settings else name: value for name, value in impl.call.params.items()
    }
    return {
        "op": case.op,
        "variant": case.variant,
        "shape": dict(sorted(case.shape.items())),
        "dtype": case.dtype.name,
        "device": case.device.name,
        "impl": impl.name,
        "params": dict(sorted((own | case.settings).items())),
        "repeat": case.repeat,
    }


def key_of(row: Row, columns: Iterable[str] = KEY) -> tuple[Any, ...]:
    """What `compare` matches, and what the repeats of a row share."""
    return tuple([spelling(row[name]) if name in MAPPINGS else row[name] for name in columns])


def spelling(mapping: dict[str, Any]) -> str:
    return mapping.spelling if isinstance(mapping, StoredMapping) else as_json(mapping)


def repeat_key_of(row: Row) -> tuple[Any, ...]:
    """What `resume` matches."""
    return key_of(row, (*KEY, "repeat"))


def case_of(row: Row) -> tuple[Any, ...]:
    """What the rows of one case share."""
    return key_of(row, ("op", "variant", "shape", "dtype", "device", "settings"))


def grouped(rows: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def standing(row: Row) -> tuple[bool, float]:
    """The least is a case's fastest impl."""
    return row["verdict"] == "yardstick", row["time_us"]


def of_case(
    case: Case, failures: Iterable[Failure], finished: Finished, marks: Collection[Mark], hardware: str
) -> list[Row]:
    """One row for each impl, in the order of the op's file."""
    found: dict[int, Row] = {one.index: {"status": one.status, "reason": one.reason} for one in failures}
    if timed := finished.timed:
        baseline = next((one for one in timed if case.impls[one.index].name == case.baseline), timed[0])
        rivals = {one.index: one.work_s for one in timed if not case.impls[one.index].yardstick}
        verdicts = dict(zip(rivals, stats.verdicts([*rivals.values()], case.device.tie_below), strict=True))
        for one in timed:
            verdict = verdicts.get(one.index, "yardstick")
            found[one.index] = _figures(case, one, baseline, finished.ceilings) | {
                "verdict": verdict,
                "clock": finished.clock,
            }
    for mark in sorted(marks, key=lambda mark: mark.value):
        if mark.index is not None:
            found[mark.index].setdefault(mark.column, []).append(mark.value)

    shared: Row = {"settings": dict(sorted(case.settings.items())), "matrix": list(case.matrix)}
    shared |= {"machine": platform.node(), "hardware": hardware, "step": case.step}
    return [
        blank() | identity(case, impl) | shared | _names(case, impl) | found[index]
        for index, impl in enumerate(case.impls)
    ]


def _names(case: Case, impl: Impl) -> Row:
    file = case.problem and os.path.basename(impl.call.kwargs.get("file") or case.problem)
    return {"label": impl.label, "function": file or impl.call.origin}


def _figures(case: Case, timed: Timed, baseline: Timed, ceilings: dict[str, float]) -> Row:
    seconds, low, high = stats.median_interval(timed.work_s)
    speedup = stats.ratio(baseline.work_s, timed.work_s)
    gb_per_s = timed.bytes / seconds / 1e9 if timed.bytes else None
    tflop_per_s = timed.flops / seconds / 1e12 if timed.flops else None
    of_copy = (gb_per_s or 0) / ceilings.get("copy_gb_per_s", math.inf)
    of_matrix = (tflop_per_s or 0) / ceilings.get(f"{case.dtype.name}_tflop_per_s", math.inf)

    metrics = {
        name: value["per_second"] / seconds if isinstance(value, dict) and "per_second" in value else value
        for name, value in timed.metrics.items()
    }
    own_notes = metrics.pop("notes", [])
    notes = [*map(str, own_notes if isinstance(own_notes, list) else [own_notes]), *timed.notes]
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
        "kernels": timed.kernels,
        "metrics": metrics,
        "notes": notes,
        "baseline": case.impls[baseline.index].label,
        "stopped": timed.stopped,
        "work": timed.work,
        "code": timed.code,
        "profile": timed.profile,
        "raw_us": [round(sample * 1e6, 3) for sample in timed.work_s],
        "raw_call_us": [round(sample * 1e6, 3) for sample in timed.call_s],
    }


def compact(value: Any) -> str:
    """A field's value as a user would type it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(compact, value))}]"
    return str(value) if type(value) in (str, int) else json.dumps(value, separators=(",", ":"), default=str)
