"""What follows a run's tables: how to read them, why rows have no time, and warnings."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from runner.core.rows import NOT_FAILED, Row, grouped
from runner.report.text import EDITED_MARK, counted, with_case_names
from runner.report.times import Numbers, has_call_time

MOST_NAMED, MOST_NAMING_WIDTH = 3, 80


class Footnote(NamedTuple):
    mark: str
    text: str
    kind: str  # `skipped`, `failed`, `warning` or `edited`


def numbers(rows: list[Row]) -> Numbers:
    reasons = dict.fromkeys((row["status"], row["reason"]) for row in rows if row["status"] != "ok")
    return {reason: number for number, reason in enumerate(reasons, 1)}


def legend(rows: list[Row]) -> Iterator[str]:
    measured = [row for row in rows if row["status"] == "ok" and not row["matrix"]]
    if baselines := dict.fromkeys(row["baseline"] for row in measured if row["baseline"] != row["label"]):
        yield f"Median time, and speed-up over {' or '.join(baselines)}.  * fastest  = tied for fastest"
    if any(map(has_call_time, measured)):
        yield "A second line is the time of each call from Python, back to back."
    if measured:
        yield "roof: the least time that the hardware allows, as a share of the fastest impl's."


def footnotes(rows: list[Row]) -> Iterator[Footnote]:
    if all(row["status"] == "ok" and not (row["notes"] or row["manual_code"]) for row in rows):
        return
    rows = with_case_names(rows)
    totals = Counter(row["label"] for row in rows)
    by_reason = grouped(rows, lambda row: (row["status"], row["reason"]))
    for (status, reason), number in numbers(rows).items():
        text = f"{status}: {_whose(by_reason[status, reason], totals)}: {reason}"
        yield Footnote(f"[{number}]", text, "skipped" if status in NOT_FAILED else "failed")
    for note, some in _listed_in(rows, "notes").items():
        yield Footnote("~", f"{note}: {_whose(some, totals)}", "warning")
    for file, some in _listed_in(rows, "manual_code").items():
        yield Footnote(EDITED_MARK, f"manual code: {_whose(some, totals)}: {file}", "edited")


def _listed_in(rows: list[Row], column: str) -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}
    for row in rows:
        for item in dict.fromkeys(row[column]):
            found.setdefault(item, []).append(row)
    return found


def _whose(some: list[Row], totals: Counter[str]) -> str:
    """Names `some` of the rows briefly. `totals` counts all the rows of each impl."""
    labels = dict.fromkeys(row["label"] for row in some)
    if len(some) == sum(totals[label] for label in labels) and len(labels) <= MOST_NAMED:
        return ", ".join(labels)
    named = ", ".join(f"{row['label']} ({row['case']})" if row["case"] else row["label"] for row in some)
    if len(some) <= MOST_NAMED and len(named) <= MOST_NAMING_WIDTH:
        return named
    return counted(len(some), "row") + (f" of {', '.join(labels)}" if len(labels) <= MOST_NAMED else "")
