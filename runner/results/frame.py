"""Stored rows as a DataFrame, and the files that are made from it."""

import json
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from runner.errors import UsageError, describe
from runner.results import escape, store
from runner.results.rows import COLUMNS, FIGURES, KEY, NOT_FAILED, NOTE_SEPARATOR, Row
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
REPORT, HISTORY = "report.html", "history.html"
SEVERAL = " + "  # between the machines of a row whose repeats ran on several
_MERGED = (*COLUMNS, "repeats", "each_repeat")
_RAW = ("raw_us", "raw_call_us")
_SUMMARY_RECORD = ("command", "started", "git_commit", "machine", "versions", "ceilings")


@dataclass(frozen=True)
class Results:
    name: str
    record: dict[str, Any]  # empty for a CSV file
    rows: pd.DataFrame
    folder: Path | None = None  # of a run


def read(source: str | os.PathLike[str]) -> Results:
    """Reads a run's folder, its summary.json or its results.csv."""
    path = Path(source)
    if not path.exists():
        raise UsageError(f"there is no run or file at {path}")
    if path.is_dir() or path.name in (store.RECORD, store.ROWS):
        run = Run.open(path if path.is_dir() else path.parent)
        return Results(str(source), run.record(), _merged(run), run.folder)
    if path.suffix.lower() in (".html", ".htm"):
        raise UsageError(f"{path} is a page, for a browser; name the run's folder")
    try:
        if path.suffix.lower() == ".csv":
            record, rows = (
                {},
                pd.read_csv(path, dtype=str, keep_default_na=False).fillna("").map(escape.from_csv),
            )
        else:
            record = store.read_json(path)
            rows = pd.DataFrame(record.pop("rows"))
        if missing := [column for column in (*KEY, "status", "time_us") if column not in rows]:
            raise KeyError(missing[0])
        return Results(str(source), record, _checked(_typed(rows, _MERGED), path))
    except (OSError, ValueError, KeyError) as error:
        lacks = f": it lacks {error}" if isinstance(error, KeyError) else ""
        raise UsageError(f"{path} is not a run's {store.SUMMARY} or {store.CSV}{lacks}") from None


def load(sources: Iterable[str | os.PathLike[str]], repeats: bool) -> pd.DataFrame:
    frames = []
    for source in sources:
        if repeats:
            rows = _typed(pd.DataFrame(Run.open(source).rows()), (*COLUMNS, "repeat", *_RAW))
        else:
            rows = read(source).rows
        frames.append(rows.assign(run=str(source)))
    if not frames:
        raise UsageError("name at least one run")
    return pd.concat(frames, ignore_index=True)


def records(frame: pd.DataFrame) -> list[Row]:
    """Plain values, with None for a missing figure."""
    plain = frame.astype(object).where(frame.notna(), None)
    return [dict(zip(frame.columns, values, strict=True)) for values in plain.to_numpy().tolist()]


def export(run: Run, results: Results) -> None:
    """Writes the rows without their raw samples, and the page. The summary has a row to a line, for diffs."""
    rows = records(results.rows)
    run.write(store.CSV, escape.as_csv(list(results.rows.columns), (row.values() for row in rows)))
    head = {name: results.record.get(name) for name in ("format_version", *_SUMMARY_RECORD)}
    lines = results.rows.to_json(orient="records", lines=True).strip().split("\n")
    run.write(store.SUMMARY, json.dumps(head)[:-1] + ', "rows": [\n' + ",\n".join(lines) + "\n]}\n")
    try:
        from runner.results import page  # `compare` and `load` do without it

        html = page.of_run(rows, results)
    except (Exception, KeyboardInterrupt) as error:  # the table is still to be shown
        print(
            f"warning: no page was drawn ({describe(error)}); `report {run.name}` tries again",
            file=sys.stderr,
        )
    else:
        run.write(REPORT, html)


def _merged(run: Run) -> pd.DataFrame:
    by_key: dict[tuple[str, ...], list[Row]] = {}
    for row in run.rows():
        light = {name: value for name, value in row.items() if name not in _RAW}
        by_key.setdefault(tuple(row[column] for column in KEY), []).append(light)
    return _typed(pd.DataFrame([_merge(repeats) for repeats in by_key.values()]), _MERGED)


def _merge(repeats: list[Row]) -> Row:
    """One row for all repeats. A failure in any is a failure, and a win needs all of them."""
    merged = {"repeats": len(repeats), "each_repeat": "{}"}
    edited = {name for row in repeats for name in row.get("manual_code", "").split()}
    merged["manual_code"] = " ".join(sorted(edited))
    for column in ("machine", "hardware"):
        merged[column] = SEVERAL.join(sorted({row.get(column, "") for row in repeats}))
    unmeasured = sorted(
        (row for row in repeats if row["status"] != "ok"), key=lambda row: row["status"] in NOT_FAILED
    )
    if unmeasured or len(repeats) == 1:
        return (unmeasured or repeats)[0] | merged

    figures = pd.DataFrame(repeats, columns=list(FIGURES), dtype=float)
    middle = figures.median().to_dict() | {"samples": figures["samples"].sum()}
    middle |= figures[["ci_low_us", "speedup_low"]].min().to_dict()
    middle |= figures[["ci_high_us", "speedup_high", "max_error"]].max().to_dict()
    verdicts = {row["verdict"] for row in repeats}
    notes = dict.fromkeys(note for row in repeats for note in row["notes"].split(NOTE_SEPARATOR) if note)
    merged |= {
        "verdict": verdicts.pop() if len(verdicts) == 1 else "tie",
        "notes": NOTE_SEPARATOR.join(notes),
        "profile": next(filter(None, (row.get("profile") for row in repeats)), ""),
        "each_repeat": json.dumps({name: [row[name] for row in repeats] for name in METRICS}),
    }
    return repeats[0] | {str(name): value for name, value in middle.items()} | merged


def _checked(rows: pd.DataFrame, path: Path) -> pd.DataFrame:
    """A small file may have been edited, or cut down to a few columns."""
    for number, row in enumerate(records(rows), 1):
        if row["status"] == "ok" and not (row["time_us"] or 0) > 0:
            raise UsageError(f"{path}: row {number} is ok, but has no time_us")
        for column in ("shape", "params", "settings", "metrics", "profile"):
            try:
                json.loads(row[column] or "{}").keys()
            except (ValueError, AttributeError):
                raise UsageError(f"{path}: the {column} of row {number} is not a JSON object") from None
    return rows.assign(label=rows["label"].where(rows["label"] != "", rows["impl"]))


def _typed(rows: pd.DataFrame, columns: tuple[str, ...]) -> pd.DataFrame:
    rows = rows.reindex(columns=list(columns))
    for name in columns:
        if name in (*FIGURES, "repeat", "repeats"):
            numbers = pd.to_numeric(rows[name]).astype(float)
            whole = name in ("samples", "peak_bytes", "repeat", "repeats")
            rows[name] = numbers.round().astype("Int64") if whole else numbers
        elif name not in _RAW:
            rows[name] = rows[name].astype(object).fillna("").astype(str)
    return rows
