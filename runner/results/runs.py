"""A whole run's rows, with their repeats merged: from its folder, its summary or its CSV file, and back."""

import functools
import json
import math
import operator
import os
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.core.errors import UsageError, unknown
from runner.core.rows import COLUMNS, FIGURES, KEY, NOT_FAILED, STATUSES, Row, grouped, key_of
from runner.results import codec, csv_file, store, tuned
from runner.results.store import Run

# The figures that `compare` can judge, and so needs from each repeat. True where more is better.
METRICS = {
    "time_us": False,
    "call_us": False,
    "mean_us": False,
    "peak_bytes": False,
    "speedup": True,
    "gb_per_s": True,
    "tflop_per_s": True,
}
MERGED_COLUMNS = (*COLUMNS, "repeats", "each_repeat", "started", "finished")
_OF_COLUMNS = operator.itemgetter(*COLUMNS)
_BLANK = dict.fromkeys(MERGED_COLUMNS)
SEVERAL = " + "  # between the machines of a row whose repeats ran on several
# How a figure of several repeats is found, where it is not their median.
_COMBINED: dict[str, Any] = {"samples": sum, "ci_low_us": min, "speedup_low": min} | dict.fromkeys(
    ("ci_high_us", "speedup_high", "max_error"), max
)
_SUMMARY_RECORD = ("format_version", "command", "started", "git_commit", "machine", "versions", "ceilings")


@dataclass(frozen=True)
class Results:
    name: str
    record: dict[str, Any]  # empty for a CSV file
    rows: list[Row]
    folder: Path | None = None  # of a run
    path: Path | None = None  # the run's folder, or the file if it is a copy

    @functools.cached_property
    def winners(self) -> list[tuned.Record]:
        return tuned.entries(tuned.read(Run(self.folder), store.WINNERS) if self.folder else ())

    @functools.cached_property
    def searches(self) -> dict[str, list[tuned.Record]]:
        return tuned.searches(tuned.read(Run(self.folder), store.TRIES) if self.folder else ())

    @property
    def is_finished(self) -> bool:
        return (
            all(row["finished"] != "false" for row in self.rows[:1])
            and self.record.get("finished") is not False
        )


def read(source: str | os.PathLike[str]) -> Results:
    """Reads a run's folder, its summary.json or its results.csv."""
    path = Path(source)
    if not path.exists():
        raise UsageError(f"there is no run or file at {path}")
    if path.is_dir() or path.name in (store.RECORD, store.ROWS):
        run = Run.open(path if path.is_dir() else path.parent)
        record = run.record()
        rows = merged(run.rows(raw=False), record)
        if "finished" not in record:
            record["finished"] = (run.folder / store.SUMMARY).exists() and _has_all_repeats(rows, record)
        return Results(str(source), record, rows, run.folder, run.folder)
    if path.suffix.lower() in (".html", ".htm"):
        raise UsageError(f"{path} is a page, for a browser; name the run's folder")
    record = {} if path.suffix.lower() == ".csv" else store.read_json(path)
    try:
        stored = record.pop("rows") if record else csv_file.read(path)
        for column in (*KEY, "status", "time_us"):
            if not any(column in row for row in stored):
                raise KeyError(column)
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        lacks = f": it lacks {error}" if isinstance(error, KeyError) else ""
        raise UsageError(f"{path} is not a run's {store.SUMMARY} or {store.CSV}{lacks}") from None
    rows, path = [_checked(row, n, path) for n, row in enumerate(stored, 1)], path.resolve()
    if not any(row["finished"] for row in rows[:1]) and not _has_all_repeats(rows, record):
        rows = [row | {"finished": "false"} for row in rows]
    return Results(
        str(source), record, rows, path=path.parent if (path.parent / store.RECORD).exists() else path
    )


def merged(rows: Iterable[Row], record: dict[str, Any]) -> list[Row]:
    """Each says when its run began and whether that ended, since a CSV file has nowhere else to."""
    light = (dict(zip(COLUMNS, _OF_COLUMNS(row), strict=True)) for row in rows)
    finished = str(record.get("finished", "")).lower()
    of_run = {"started": record.get("started", "") * bool(finished), "finished": finished}
    return [_merge(repeats) | of_run for repeats in grouped(light, key_of).values()]


def _has_all_repeats(rows: list[Row], record: dict[str, Any]) -> bool:
    """Format 1 did not say whether a run was finished."""
    return len({row["repeats"] or 1 for row in rows} | {record.get("repeats")} - {None}) <= 1


def export(run: Run, results: Results) -> None:
    """Writes the rows without their raw samples. The summary has a row to a line, for diffs."""
    rows = list(map(codec.encode, results.rows))
    run.write(store.CSV, csv_file.as_csv(MERGED_COLUMNS, (row.values() for row in rows)))
    head = json.dumps({name: results.record.get(name) for name in _SUMMARY_RECORD})
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
    run.write(store.SUMMARY, f'{head[:-1]}, "rows": [\n{lines}\n]}}\n')
    if results.searches:
        run.write(store.TUNED, tuned.as_text(results.winners))


def _merge(repeats: list[Row]) -> Row:
    """One row for all repeats. A failure in any is a failure, and a win needs all of them."""
    shared: Row = {"repeats": len(repeats), "each_repeat": {}}
    if len(repeats) == 1:
        return repeats[0] | shared
    shared["manual_code"] = sorted({name for row in repeats for name in row["manual_code"]})
    for column in ("machine", "hardware", "clock", "work"):
        shared[column] = SEVERAL.join(sorted({row[column] for row in repeats} - {""}))
    unmeasured = sorted(
        (row for row in repeats if row["status"] != "ok"), key=lambda row: row["status"] in NOT_FAILED
    )
    if unmeasured:
        return unmeasured[0] | shared

    for name in FIGURES:
        if values := [row[name] for row in repeats if row[name] is not None]:
            figure = _COMBINED.get(name, statistics.median)(values)
            shared[name] = round(figure) if name in codec.WHOLE else figure
    verdicts = {row["verdict"] for row in repeats}
    shared |= {
        "verdict": verdicts.pop() if len(verdicts) == 1 else "tie",
        "notes": list(dict.fromkeys(note for row in repeats for note in row["notes"])),
        "profile": next(filter(None, (row["profile"] for row in repeats)), {}),
        "each_repeat": {name: [row[name] for row in repeats] for name in METRICS},
    }
    return repeats[0] | shared


def _is_a_figure(value: Any, metric: str) -> bool:
    if type(value) not in (int, float):
        return value is None and metric != "time_us"
    return bool(0 < value < math.inf or (value == 0 and metric == "peak_bytes"))


def _checked(stored: Row, number: int, path: Path) -> Row:
    """A small file may have been edited, or cut down to a few columns."""
    try:
        row = codec.decode(_BLANK | stored)
        row["status"], row["finished"] = row["status"].strip().lower(), row["finished"].lower()
        if row["status"] not in STATUSES:
            raise unknown("status", row["status"], STATUSES)
        for metric, values in row["each_repeat"].items():
            if not (isinstance(values, list) and all(_is_a_figure(one, metric) for one in values)):
                raise ValueError(f"each_repeat has {values!r:.60} for {metric}, and needs positive numbers")
            if len(values) != (row["repeats"] or len(values)):
                raise ValueError(
                    f"each_repeat has {len(values)} values of {metric} for {row['repeats']} repeats"
                )
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{path}: row {number}: {error}") from None
    if row["status"] == "ok" and not (row["time_us"] or 0) > 0:
        raise UsageError(f"{path}: row {number} is ok, but has no time_us")
    return {name: row[name] for name in MERGED_COLUMNS} | {"label": row["label"] or row["impl"]}
