"""What a search stores as it goes, and `tuned.json`. docs/tuning.md describes them."""

import contextlib
import json
import os
from collections.abc import Iterable
from typing import Any

from runner.core.rows import Row, as_json, case_of
from runner.results import store
from runner.results.store import TRIES, TUNED, WINNERS, Run

__all__ = ["TRIES", "TUNED", "WINNERS", "Record"]

Record = dict[str, Any]

FORMAT_VERSION = 1
_OF_A_SEARCH = ("op", "variant", "impl", "shape", "dtype", "device", "settings")


def append(run: Run, name: str, record: Record) -> None:
    with store.writing(run.folder / name), (run.folder / name).open("a+b") as file:
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":  # it was cut short
            file.truncate(os.pread(file.fileno(), file.tell(), 0).rfind(b"\n") + 1)
        file.write(json.dumps(record, default=str).encode() + b"\n")


def read(run: Run, name: str) -> list[Record]:
    """With those of launched jobs. A line that was cut short is left out, and so is measured again."""
    records = []
    for path in (folder / name for folder in (run.folder, *run.attempts())):
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with contextlib.suppress(ValueError):
                if isinstance(record := json.loads(line), dict) and record.keys() >= {
                    *_OF_A_SEARCH,
                    "params",
                }:
                    records.append(record)
    return records


def search_of(record: Record) -> str:
    return as_json([record[name] for name in _OF_A_SEARCH])


def entries(winners: Iterable[Record]) -> list[Record]:
    """The last winner of each search."""
    return list({search_of(one): one for one in winners}.values())


def searches(tries: Iterable[Record]) -> dict[str, list[Record]]:
    """The tries of each, in order, with the last word on each config."""
    found: dict[str, dict[str, Record]] = {}
    for one in tries:
        found.setdefault(search_of(one), {})[as_json(one["params"])] = one
    return {search: list(its.values()) for search, its in found.items()}


def of_rows(records: Iterable[Record], rows: Iterable[Row]) -> list[Record]:
    """Those of the searches that have some of these rows."""
    shown = {(case_of(row), row["impl"]) for row in rows}
    return [one for one in records if (case_of(one), one["impl"]) in shown]


def as_text(winners: Iterable[Record]) -> str:
    """An entry to a line, for diffs."""
    lines = ",\n".join(json.dumps(one, default=str) for one in entries(winners))
    return f'{{"format_version": {FORMAT_VERSION}, "entries": [\n{lines}\n]}}\n'
