"""What a run of problem files says of each candidate, over all its cases."""

import statistics
from typing import Any

from runner.core import stats
from runner.core.case import PROBLEM_BASELINE as BASELINE
from runner.core.rows import NOT_FAILED, Row, grouped
from runner.results.runs import Results

LEAST_GAIN = 1.02


def of_run(results: Results) -> list[dict[str, Any]]:
    problems = {job["op"]["name"] for job in results.record.get("jobs", ()) if job["op"].get("problem")}
    rows = (row for row in results.rows if row["op"] in problems and row["impl"] != BASELINE)
    return [_judged(its) for its in grouped(rows, lambda row: (row["op"], row["label"])).values()]


def summary(candidates: list[dict[str, Any]]) -> dict[str, Any]:
    counts = {
        "right": sum(one["status"] == "ok" for one in candidates),
        "faster": sum(one["faster"] for one in candidates),
    }
    shares = {f"share_{name}": count / max(len(candidates), 1) for name, count in counts.items()}
    return {"candidates": len(candidates), **counts, **shares}


def _judged(rows: list[Row]) -> dict[str, Any]:
    """One failure is a failure. It is faster if it is right, and the low ends of its intervals say so."""
    timed = [row for row in rows if row["status"] == "ok"]
    deciding = next((row for row in rows if row["status"] not in NOT_FAILED), (timed or rows)[0])
    compared = [row for row in timed if row["baseline"] == BASELINE and deciding["status"] == "ok"]
    speedup, low = (
        statistics.geometric_mean(row[name] for row in compared) if compared else None
        for name in ("speedup", "speedup_low")
    )
    has_intervals = all(row["samples"] >= stats.FEWEST_ROUNDS * row["repeats"] for row in compared)
    columns = ("shape", "dtype", "device", "status", "reason", "time_us", "speedup", "notes")
    return {
        "problem": deciding["op"],
        "candidate": deciding["label"],
        "status": deciding["status"],
        "reason": deciding["reason"],
        "speedup": speedup,
        "faster": bool(low and speedup and low > 1 and speedup >= LEAST_GAIN and has_intervals),
        "cases": [{name: row[name] for name in columns} for row in rows],
    }
