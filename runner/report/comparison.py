"""A comparison as a table, Markdown or JSON."""

import collections
import json
from typing import Any, NamedTuple

from rich.console import Console

from runner.core.rows import KEY, Row
from runner.report import terminal
from runner.report.markdown import markdown, markdown_table
from runner.report.text import EDITED_MARK, counted, describe_cases, duration, printable, significant
from runner.results import codec
from runner.results.compare import FAILED, LARGE_DRIFT, PASSED, UNDECIDED, Change, Comparison, figure
from runner.results.runs import Results

_HEADS = ("case", "impl", "old", "new", "cost", "interval", "verdict")


# A pull request's comment holds 65,536 characters, and its reader wants the rows that matter.
MOST_MARKDOWN_LINES, MOST_MARKDOWN_LETTERS = 50, 200
_OUTCOMES = {PASSED: "Passed", FAILED: "FAILED", UNDECIDED: "UNDECIDED"}

_Lines = list[tuple[Change, list[str]]]


class Gated(NamedTuple):
    """What `gate` has set against what."""

    old: Results
    new: Results
    revision: str | None  # as it was typed
    repeats: int


def show(comparison: Comparison, gated: Gated | None, console: Console) -> None:
    title, lines = _lines(comparison)
    console.print(title)
    styled = [(cells, _style(comparison, change)) for change, cells in lines]
    terminal.show_table(_HEADS, styled, [head in ("case", "impl", "verdict") for head in _HEADS], console)
    for line in [*_sides(gated), *_remarks(comparison, lines), _outcome(comparison)]:
        console.print(line, soft_wrap=True)


def as_markdown(comparison: Comparison, gated: Gated | None) -> str:
    title, lines = _lines(comparison)
    shown = lines
    if gated and lines[MOST_MARKDOWN_LINES:]:
        shown = sorted(lines, key=lambda line: _urgency(comparison, line[0]))[:MOST_MARKDOWN_LINES]
    most = MOST_MARKDOWN_LETTERS if gated else None
    table = markdown_table(
        _HEADS, ([markdown(cell[:most]) for cell in cells] for _, cells in shown), [True] * 7
    )
    more = [f"{len(lines) - len(shown):,} more rows matter less; --format json has all."] * (
        shown is not lines
    )
    remarks = [markdown(line[: most and 2 * most]) for line in _remarks(comparison, shown)]
    outcome = markdown(_outcome(comparison))
    if not gated:
        return "\n\n".join([markdown(title), table, *remarks, outcome])
    return "\n\n".join(
        [
            f"**{outcome}**",
            *map(
                markdown,
                [*_sides(gated), *(f"Warning: {one[:1000]}" for one in comparison.warnings), title[:1000]],
            ),
            table,
            *more,
            *remarks,
        ]
    )


def as_json(comparison: Comparison, gated: Gated | None) -> str:
    def side(row: Row | None) -> Row | None:
        return row and {
            "status": row["status"],
            "reason": row["reason"],
            "manual_code": codec.encode(row)["manual_code"],
            "value": figure(row, comparison.rules.metric),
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
    head: dict[str, Any] = {
        "metric": comparison.rules.metric,
        "threshold": comparison.rules.threshold,
        "warnings": comparison.warnings,
    }
    head |= {"passed": comparison.status == PASSED, "outcome": _OUTCOMES[comparison.status].lower()}
    head |= {"unfinished": list(comparison.unfinished)}
    if gated:
        head |= {f"{side}_commit": getattr(gated, side).record.get("git_commit") for side in ("old", "new")}
    lines = ",\n".join(map(json.dumps, rows))
    return f'{json.dumps(head)[:-1]}, "rows": [\n{lines}\n]}}'


def _lines(comparison: Comparison) -> tuple[str, _Lines]:
    changes = [change for change in comparison.changes if change.verdict != "skipped"]
    title, names = describe_cases([change.row for change in changes])
    lines = []
    for change, name in zip(changes, names, strict=True):
        values = [
            EDITED_MARK * bool(row and row["manual_code"]) + _value(row, comparison.rules.metric)
            for row in (change.old, change.new)
        ]
        verdict = change.verdict if change.gated else f"({change.verdict})"
        label = printable(change.row["label"] or change.row["impl"])
        lines.append((change, [name, label, *values, _percent(change.ratio), _interval(change), verdict]))
    return f"{comparison.rules.metric} of {title}" if title else comparison.rules.metric, lines


def _style(comparison: Comparison, change: Change) -> str:
    if not change.gated:
        return "dim"
    if comparison.fails(change) or comparison.is_undecided(change):
        return "bold red" if comparison.fails(change) else "yellow"
    return "green" if change.verdict == "faster" else ""


def _urgency(comparison: Comparison, change: Change) -> tuple[Any, ...]:
    is_quiet = not change.gated or change.verdict == "same"
    return not comparison.fails(change), not comparison.is_undecided(change), is_quiet, -(change.ratio or 1)


def _sides(gated: Gated | None) -> list[str]:
    if not gated:
        return []
    old, new = (short_commit(one.record.get("git_commit")) for one in (gated.old, gated.new))
    hardware = "; ".join(dict.fromkeys(row["hardware"] for row in gated.new.rows))
    return [
        printable(
            f"New is the working tree at {new}, and old is {gated.revision or gated.old.name} at {old}. "
            f"Measured on {hardware}, with up to {counted(gated.repeats, 'repeat')}."
        )
    ]


def short_commit(commit: str | None) -> str:
    name, _, dirty = (commit or "").partition("-")
    return name[:10] + " with changes" * bool(dirty) if name else "an unknown commit"


def _remarks(comparison: Comparison, lines: _Lines) -> list[str]:
    remarks = [
        printable(f"{change.verdict}: {' '.join(cells[:2]).strip()}: {change.new['reason']}")
        for change, cells in lines
        if change.new and change.verdict in ("failing", "lost")
    ]
    remarks += [
        printable(
            f"fixed, but not compared: {' '.join(cells[:2]).strip()} at the revision: {change.old['reason']}"
        )
        for change, cells in lines
        if change.old and change.gated and comparison.could_not_run(change)
    ]
    for side in ("old", "new"):
        rows = [row for change, _ in lines if (row := getattr(change, side))]
        if files := sorted({file for row in rows for file in row["manual_code"]}):
            remarks.append(
                printable(f"{EDITED_MARK} In {side.upper()}, manual code replaced {', '.join(files)}")
            )
    if drifts := sorted(change.drift for change, _ in lines if change.drift):
        span = " to ".join(dict.fromkeys((_percent(drifts[0]), _percent(drifts[-1]))))
        remarks.append(
            f"The controls, in brackets, moved by {span}; that is taken out of the other rows' cost."
        )
    if alone := sum(change.controls_ignored for change, _ in lines):
        remarks.append(f"Rows judged without the controls, which varied far more than they did: {alone}.")
    return [*remarks, *_advice(comparison)]


def _advice(comparison: Comparison) -> list[str]:
    """What to do next about whatever is undecided."""
    verdicts, is_paired = {one.verdict for one in comparison.changes if one.gated}, comparison.rules.paired
    more = "raise --budget" if is_paired else "measure both sides with more repeats=N, or use `gate`"
    anew = "see whether its new time is right for the new work" if is_paired else "measure the baseline again"
    advice = {
        "suspect": f"suspect: it may be worse than the threshold, but is too noisy to tell; {more}.",
        "unsure": f"unsure: it looks no worse than the threshold, but that is not shown; {more}.",
        "drifted": f"drifted: its controls moved by over {LARGE_DRIFT}x, so they may have changed too; "
        "measure again on a quiet machine, or use `gate` with a revision.",
        "changed": f"changed: its inputs or kwargs differ, so it is not the same work; {anew}.",
    }
    unfinished = (
        printable(
            f"{side} is unfinished, so rows may be missing; `resume` the run of {name}, or measure it again."
        )
        for side, name in comparison.unfinished.items()
    )
    return [*(line for verdict, line in advice.items() if verdict in verdicts), *unfinished]


def _outcome(comparison: Comparison) -> str:
    counts = collections.Counter(
        one.verdict for one in comparison.changes if one.gated and one.verdict != "skipped"
    )
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return (
        f"{_OUTCOMES[comparison.status]} at a threshold of {comparison.rules.threshold * 100:g}%: {summary}."
    )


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
