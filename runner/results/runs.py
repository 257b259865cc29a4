"""A whole run's rows, with their repeats merged: from its folder, its summary or its CSV file, and back."""

import json
import os
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.core.errors import UsageError
from runner.core.rows import COLUMNS, FIGURES, KEY, NOT_FAILED, Row, grouped, key_of
from runner.results import codec, csv_file, store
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
MERGED_COLUMNS = (*COLUMNS, "repeats", "each_repeat")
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


def read(source: str | os.PathLike[str]) -> Results:
    """Reads a run's folder, its summary.json or its results.csv."""
    path = Path(source)
    if not path.exists():
        raise UsageError(f"there is no run or file at {path}")
    if path.is_dir() or path.name in (store.RECORD, store.ROWS):
        run = Run.open(path if path.is_dir() else path.parent)
        return Results(str(source), run.record(), merged(run.rows()), run.folder)
    if path.suffix.lower() in (".html", ".htm"):
        raise UsageError(f"{path} is a page, for a browser; name the run's folder")
    record = {} if path.suffix.lower() == ".csv" else store.read_json(path)
    try:
        stored = record.pop("rows") if record else csv_file.read(path)
        for column in (*KEY, "status", "time_us"):
            if not any(column in row for row in stored):
                raise KeyError(column)
    except (OSError, ValueError, KeyError, TypeError) as error:
        lacks = f": it lacks {error}" if isinstance(error, KeyError) else ""
        raise UsageError(f"{path} is not a run's {store.SUMMARY} or {store.CSV}{lacks}") from None
    return Results(str(source), record, [_checked(row, n, path) for n, row in enumerate(stored, 1)])


def merged(rows: Iterable[Row]) -> list[Row]:
    light = ({name: row[name] for name in COLUMNS} for row in rows)
    return list(map(_merge, grouped(light, key_of).values()))


def export(run: Run, results: Results) -> None:
    """Writes the rows without their raw samples. The summary has a row to a line, for diffs."""
    rows = list(map(codec.encode, results.rows))
    run.write(store.CSV, csv_file.as_csv(MERGED_COLUMNS, (row.values() for row in rows)))
    head = json.dumps({name: results.record.get(name) for name in _SUMMARY_RECORD})
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
    run.write(store.SUMMARY, f'{head[:-1]}, "rows": [\n{lines}\n]}}\n')


def _merge(repeats: list[Row]) -> Row:
    """One row for all repeats. A failure in any is a failure, and a win needs all of them."""
    shared: Row = {"repeats": len(repeats), "each_repeat": {}}
    shared["manual_code"] = sorted({name for row in repeats for name in row["manual_code"]})
    for column in ("machine", "hardware", "clock"):
        shared[column] = SEVERAL.join(sorted({row[column] for row in repeats} - {""}))
    unmeasured = sorted(
        (row for row in repeats if row["status"] != "ok"), key=lambda row: row["status"] in NOT_FAILED
    )
    if unmeasured or len(repeats) == 1:
        return (unmeasured or repeats)[0] | shared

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


def _checked(stored: Row, number: int, path: Path) -> Row:
    """A small file may have been edited, or cut down to a few columns."""
    try:
        row = codec.decode(dict.fromkeys(MERGED_COLUMNS) | stored)
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{path}: row {number}: {error}") from None
    if row["status"] == "ok" and not (row["time_us"] or 0) > 0:
        raise UsageError(f"{path}: row {number} is ok, but has no time_us")
    return {name: row[name] for name in MERGED_COLUMNS} | {"label": row["label"] or row["impl"]}
