"""A comparison as a table, Markdown or JSON."""

import collections
import json

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from runner.core.rows import KEY, Row
from runner.report.markdown import markdown, markdown_table
from runner.report.text import EDITED_MARK, describe_cases, duration, printable, significant
from runner.results import codec
from runner.results.compare import Change, Comparison, figure

_HEADS = ("case", "impl", "old", "new", "cost", "interval", "verdict")


def show(comparison: Comparison, console: Console) -> None:
    title, lines = _lines(comparison)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for head in _HEADS:
        words = head in ("case", "impl")
        table.add_column(
            head,
            justify="left" if words or head == "verdict" else "right",
            overflow="fold",
            no_wrap=not words,
        )
    for change, cells in lines:
        style = "bold red" if comparison.fails(change) else "green" if change.verdict == "faster" else ""
        table.add_row(*map(Text, cells), style=style if change.gated else "dim")
    console.print(title, table, "", sep="\n")
    for line in _closing(comparison, lines):
        console.print(line, soft_wrap=True)


def as_markdown(comparison: Comparison) -> str:
    title, lines = _lines(comparison)
    table = markdown_table(_HEADS, ([*map(markdown, cells)] for _, cells in lines), [True] * len(_HEADS))
    return "\n\n".join([markdown(title), table, *map(markdown, _closing(comparison, lines))])


def as_json(comparison: Comparison) -> str:
    def side(row: Row | None) -> Row | None:
        return row and {
            "status": row["status"],
            "reason": row["reason"],
            "manual_code": codec.encode(row)["manual_code"],
            "value": figure(row, comparison.metric),
        }

    rows = [
        codec.encode({column: change.row[column] for column in KEY})
        | {
            name: getattr(change, name)
            for name in ("verdict", "gated", "ratio", "low", "high", "drift", "controls_ignored")
        }
        | {"fails": comparison.fails(change), "old": side(change.old), "new": side(change.new)}
        for change in comparison.changes
    ]
    head = {"metric": comparison.metric, "threshold": comparison.threshold, "warnings": comparison.warnings}
    return json.dumps(head | {"passed": not any(row["fails"] for row in rows), "rows": rows}, indent=1)


def _lines(comparison: Comparison) -> tuple[str, list[tuple[Change, list[str]]]]:
    changes = [change for change in comparison.changes if change.verdict != "skipped"]
    title, names = describe_cases([change.row for change in changes])
    lines = []
    for change, name in zip(changes, names, strict=True):
        values = [
            EDITED_MARK * bool(row and row["manual_code"]) + _value(row, comparison.metric)
            for row in (change.old, change.new)
        ]
        verdict = change.verdict if change.gated else f"({change.verdict})"
        label = printable(change.row["label"] or change.row["impl"])
        lines.append((change, [name, label, *values, _percent(change.ratio), _interval(change), verdict]))
    return f"{comparison.metric} of {title}" if title else comparison.metric, lines


def _closing(comparison: Comparison, lines: list[tuple[Change, list[str]]]) -> list[str]:
    closing = [
        printable(f"{change.verdict}: {' '.join(cells[:2]).strip()}: {change.new['reason']}")
        for change, cells in lines
        if change.new and change.verdict in ("failing", "lost")
    ]
    for side in ("old", "new"):
        rows = [row for change, _ in lines if (row := getattr(change, side))]
        if files := sorted({file for row in rows for file in row["manual_code"]}):
            closing.append(
                printable(f"{EDITED_MARK} In {side.upper()}, manual code replaced {', '.join(files)}")
            )
    if drifts := sorted(change.drift for change, _ in lines if change.drift):
        span = " to ".join(dict.fromkeys((_percent(drifts[0]), _percent(drifts[-1]))))
        closing.append(
            f"The controls, in brackets, moved by {span}; that is taken out of the other rows' cost."
        )
    if alone := sum(change.controls_ignored for change, _ in lines):
        closing.append(f"Rows judged without the controls, which varied far more than they did: {alone}.")
    counts = collections.Counter(change.verdict for change, _ in lines if change.gated)
    outcome = "FAILED" if any(map(comparison.fails, comparison.changes)) else "Passed"
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return [*closing, f"{outcome} at a threshold of {comparison.threshold * 100:g}%: {summary}."]


def _value(row: Row | None, metric: str) -> str:
    if row is None or (value := figure(row, metric)) is None:
        return "" if row is None or row["status"] == "ok" else str(row["status"])
    if metric == "peak_bytes":
        return f"{value:,.0f}"
    return duration(value) if metric.endswith("_us") else significant(value)


def _interval(change: Change) -> str:
    if change.low is None or change.high is None:
        return ""
    if change.high > 100 * change.low:  # as two repeats give
        return "too wide"
    return f"{_percent(change.low)} to {_percent(change.high)}"


def _percent(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio - 1:+.1%}" if ratio < 10 else f"{ratio:.3g}x"
