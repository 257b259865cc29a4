"""What a run comes to: its headline figures, and where it ran."""

import shlex
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.core.rows import NOT_FAILED, Row, case_of, grouped
from runner.report.grid import Cell, Grid
from runner.report.text import counted, duration, significant, size, times_as_fast
from runner.results import prediction
from runner.results.tuned import Record

MOST_STANDINGS = 2


class Tile(NamedTuple):
    label: str
    figure: str
    detail: str
    kind: str = ""


@dataclass(frozen=True)
class Ceilings:
    copy_gb_per_s: float
    floor_us: float | None
    tflop_per_s: dict[str, float]  # by dtype


@dataclass(frozen=True)
class Standing:
    """One impl against one baseline, over the cases of a device."""

    label: str
    baseline: str
    device: str
    rows: list[Row]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(row["speedup"] for row in self.rows)

    @property
    def span(self) -> tuple[float, float]:
        return min(row["speedup"] for row in self.rows), max(row["speedup"] for row in self.rows)

    @property
    def wins(self) -> int:
        return sum(row["verdict"] == "winner" for row in self.rows)


def is_compared(row: Row) -> bool:
    return bool(row["status"] == "ok" and row["speedup"] and row["baseline"] not in ("", row["label"]))


def standings(rows: list[Row]) -> list[Standing]:
    """A yardstick computes something else, so it has none."""
    rivals = (row for row in rows if is_compared(row) and row["verdict"] != "yardstick")
    groups = grouped(rivals, lambda row: (row["label"], row["baseline"], row["device"]))
    return [Standing(*key, its) for key, its in groups.items()]


def ceilings(rows: list[Row], record: dict[str, Any]) -> list[Ceilings]:
    """Those that `run.json` holds for the rows' devices."""
    stored = record.get("ceilings", {})
    found: dict[str, dict[str, float]] = {}
    for device, hardware, threads in dict.fromkeys(
        (row["device"], row["hardware"], row["params"].get("threads")) for row in rows
    ):
        key = f"cpu, {threads} threads" if device == "cpu" else device
        # The hardware is named where a cluster has several kinds.
        found |= {name: stored[name] for name in (key, f"{key} ({hardware})") if name in stored}
    return [_ceilings(one) for one in found.values() if one.get("copy_gb_per_s")]


def tiles(rows: list[Row], record: dict[str, Any], winners: Sequence[Record] = ()) -> list[Tile]:
    """A search's rows are its finalists, so its winners stand for them."""
    found = []
    for step in prediction.of_rows(rows):
        if step.impls and (best_us := step.best_step_us):
            whole = step.step["time_us"]
            found.append(
                Tile(
                    "the predicted step",
                    times_as_fast(whole / best_us),
                    f"{duration(best_us)}, from {duration(whole)}",
                )
            )
    for (impl, rival), gains in _gains(winners).items():
        detail = f"geomean of {len(gains):,} cases" if gains[1:] else "1 case"
        found.append(
            Tile(f"tuned {impl} over {rival}", times_as_fast(statistics.geometric_mean(gains)), detail)
        )
    del found[MOST_STANDINGS:]
    several = len({row["device"] for row in rows}) > 1
    for one in sorted(standings(rows), key=lambda one: (-one.wins, -len(one.rows), -one.mean))[
        : 0 if found else MOST_STANDINGS
    ]:
        label = f"{one.label} over {one.baseline}" + f", {one.device}" * several
        detail = f"geomean of {len(one.rows):,} cases" if one.rows[1:] else "1 case"
        found.append(
            Tile(label, times_as_fast(one.mean), detail + f", fastest in {one.wins}" * bool(one.wins))
        )

    real = [row for row in rows if row["status"] == "ok" and row["verdict"] != "yardstick"]
    if best := max((row for row in real if row["gb_per_s"]), key=lambda row: row["gb_per_s"], default=None):
        copy = "".join(
            f"; memory copies at {significant(one.copy_gb_per_s)}" for one in ceilings([best], record)
        )
        found.append(Tile("highest bandwidth", f"{significant(best['gb_per_s'])} GB/s", best["label"] + copy))

    statuses = Counter(row["status"] for row in rows)
    failed = sum(count for status, count in statuses.items() if status not in NOT_FAILED)
    others = [f"{count:,} {status}" for status, count in statuses.items() if status != "ok"]
    detail = ", ".join(others) or f"{counted(len({*map(case_of, rows)}), 'case')}, no failures"
    if failed:
        return [*found, Tile("rows that failed", f"{failed:,} of {len(rows):,}", detail, "failed")]
    return [
        *found,
        Tile("checked and timed", counted(statuses["ok"], "row"), detail, "passed" * bool(statuses["ok"])),
    ]


def _gains(winners: Sequence[Record]) -> dict[tuple[str, str], list[float]]:
    found: dict[tuple[str, str], list[float]] = {}
    for one in winners:
        baseline = (one["baseline"] or one["impl"]).partition(" ")[0]
        for rival, gain in ((baseline, one["gain_over_baseline"]), ("its default", one["gain_over_default"])):
            if gain and rival != one["impl"]:
                found.setdefault((one["impl"], rival), []).append(gain)
    return found


def command(record: dict[str, Any]) -> str:
    return f"python -m runner {shlex.join(record['command'])}" if record.get("command") else ""


def facts(record: dict[str, Any]) -> dict[str, str]:
    machine = record.get("machine", {})
    found = {
        "Started": record.get("started", "").replace("T", " "),
        "Measured on": ", ".join(filter(None, (machine.get("name"), machine.get("system")))),
        "Commit": record.get("git_commit"),
        "Versions": ", ".join(f"{name} {version}" for name, version in record.get("versions", {}).items()),
        "Allocator": record.get("allocator"),
    }
    return {name: fact for name, fact in found.items() if fact}


def machines(rows: list[Row]) -> Grid:
    places = grouped(rows, lambda row: (row["machine"], row["device"], row["hardware"]))
    lines = [[*map(Cell, (*place, f"{len(its):,}"))] for place, its in places.items()]
    return Grid("Where the rows were measured", ["machine", "device", "hardware", "rows"], lines, 3)


def ceilings_table(record: dict[str, Any]) -> Grid:
    lines = []
    for name, stored in record.get("ceilings", {}).items():
        one = _ceilings(stored)
        cells = (
            name,
            f"{significant(one.copy_gb_per_s)} GB/s",
            ", ".join(f"{dtype} {significant(rate)}" for dtype, rate in one.tflop_per_s.items()),
            duration(one.floor_us) if one.floor_us else "",
            size(stored["cache_bytes"]) if stored.get("cache_bytes") else "",
        )
        lines.append([*map(Cell, cells)])
    return Grid("Measured ceilings", ["device", "copy", "matrix TFLOP/s", "a tiny call", "cache"], lines)


def _ceilings(stored: dict[str, float]) -> Ceilings:
    suffix = "_tflop_per_s"
    rates = {name.removesuffix(suffix): rate for name, rate in stored.items() if name.endswith(suffix)}
    return Ceilings(stored.get("copy_gb_per_s", 0), stored.get("floor_us"), rates)
