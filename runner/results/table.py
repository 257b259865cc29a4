"""The one table of a sweep: a line for each case, with its impls side by side."""

from collections.abc import Iterator

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from runner.results import extras
from runner.results.rows import CASE, NOT_FAILED, NOTE_SEPARATOR, Row, standing
from runner.results.text import EDITED_MARK, describe_cases, duration, printable, significant

IMPL_WIDTH = 18  # a time, a speed-up, the marks and the padding
OTHER_WIDTH = 28  # the least for the case and the roofline
MOST_NAMED, MOST_NAMING_WIDTH = 3, 80
_MARKS = {"winner": "* ", "tie": "= "}
_STYLES = {"winner": "bold green", "tie": "green"}

Case = dict[str, Row]  # by the impl's label


def show(frame: pd.DataFrame, console: Console) -> None:
    if frame.empty:
        return
    rows: list[Row] = frame.to_dict("records")  # type: ignore[assignment]
    for row, name in zip(rows, describe_cases(rows)[1], strict=True):
        row["case"] = name
    reasons = list(dict.fromkeys((row["status"], row["reason"]) for row in rows if row["status"] != "ok"))
    numbers = {reason: number for number, reason in enumerate(reasons, 1)}

    listed = [row for row in rows if not row["matrix"]]
    main = [_times(listed, console.width, numbers)] if listed else []
    for table in (*main, *extras.figure_tables(listed), *extras.matrices(rows)):
        for segments in console.render_lines(table, pad=False):
            rendered = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            rendered.rstrip()
            console.print(rendered)
        console.print()

    for line in _legend(listed):
        console.print(Text(line, style="dim"))
    for (status, reason), number in numbers.items():
        whose = _whose([row for row in rows if (row["status"], row["reason"]) == (status, reason)], rows)
        _footnote(
            console, f"[{number}]", f"{status}: {whose}: {reason}", "" if status in NOT_FAILED else "red"
        )
    for note in dict.fromkeys(note for row in rows for note in _notes(row)):
        _footnote(
            console, "~", f"{note}: {_whose([row for row in rows if note in _notes(row)], rows)}", "yellow"
        )
    for file in dict.fromkeys(file for row in rows for file in row["manual_code"].split()):
        whose = _whose([row for row in rows if file in row["manual_code"].split()], rows)
        _footnote(console, EDITED_MARK, f"manual code: {whose}: {file}", "magenta")


def _times(rows: list[Row], width: int, numbers: dict[tuple[str, str], int]) -> Table:
    sections = _sections(rows)
    labels = [list(dict.fromkeys(row["label"] for row in section)) for section in sections]
    columns = min(max(map(len, labels)), max(1, (width - OTHER_WIDTH) // IMPL_WIDTH))
    table = Table(
        box=box.HORIZONTALS, show_header=False, pad_edge=False, show_edge=False, collapse_padding=True
    )
    table.add_column(overflow="fold")
    for _ in range(columns + 1):
        table.add_column(justify="right", overflow="fold", min_width=5, max_width=IMPL_WIDTH - 1)
    for section, names in zip(sections, labels, strict=True):
        _add_section(table, section, names, columns, numbers)
    return table


def _sections(rows: list[Row]) -> list[list[Row]]:
    """An op's variants share a section where they have the same impls, on one device."""
    by_variant: dict[tuple[str, str, str], list[Row]] = {}
    for row in rows:
        by_variant.setdefault((row["op"], row["device"], row["variant"]), []).append(row)
    labels = {key: frozenset(row["label"] for row in its) for key, its in by_variant.items()}
    sections: dict[object, list[Row]] = {}
    for row in rows:
        key = row["op"], row["device"], row["variant"]
        sections.setdefault((key[:2], labels[key]), []).append(row)
    return list(sections.values())


def _add_section(
    table: Table, rows: list[Row], labels: list[str], columns: int, numbers: dict[tuple[str, str], int]
) -> None:
    title, names = describe_cases(rows)
    cases: dict[tuple[str, ...], tuple[str, Case]] = {}
    for row, name in zip(rows, names, strict=True):
        cases.setdefault(tuple(row[column] for column in CASE), (name, {}))[1][row["label"]] = row

    for start in range(0, len(labels), columns):  # impls that do not fit continue below
        shown = labels[start : start + columns]
        gap = [""] * (columns - len(shown))
        heads = [Text(printable(label)) for label in shown]
        table.add_row(Text(title), *heads, *gap, "" if start else "roof", style="bold", end_section=True)
        for name, case in cases.values():
            cells = [_cell(case.get(label), case, numbers) for label in shown]
            table.add_row(Text(name), *cells, *gap, "" if start else _roof(list(case.values())))
        table.add_section()


def _cell(row: Row | None, case: Case, numbers: dict[tuple[str, str], int]) -> Text:
    if row is None:
        return Text()
    edited = EDITED_MARK * bool(row["manual_code"])
    if row["status"] != "ok":
        style = "dim" if row["status"] in NOT_FAILED else "bold red"
        return Text(f"{edited}{row['status']} [{numbers[row['status'], row['reason']]}]", style)

    baseline = case.get(row["baseline"])
    rivals = bool(row["verdict"])
    compared = baseline if rivals and baseline and baseline["status"] == "ok" else None

    def line(time_us: float, speedup: float) -> str:
        return duration(time_us) + (f" {significant(speedup) + 'x':>5}" if compared else "")

    marks = _MARKS.get(row["verdict"], "") + "~" * bool(row["notes"]) + edited
    cell = Text(marks + line(row["time_us"], row["speedup"]), _STYLES.get(row["verdict"], ""))
    if _has_call_time(row):
        call = line(row["call_us"], (compared or row)["call_us"] / row["call_us"])
        cell = Text.assemble(cell, "\n", (call, "dim"))
    return cell


def _has_call_time(row: Row) -> bool:
    return bool(row["status"] == "ok" and row["call_us"] != row["time_us"])


def _roof(rows: list[Row]) -> str:
    fastest = min((row for row in rows if row["status"] == "ok"), key=standing, default=None)
    return "" if fastest is None or pd.isna(fastest["roof_fraction"]) else f"{fastest['roof_fraction']:.0%}"


def _legend(rows: list[Row]) -> Iterator[str]:
    measured = [row for row in rows if row["status"] == "ok"]
    if baselines := dict.fromkeys(row["baseline"] for row in measured if row["baseline"] != row["label"]):
        yield printable(
            f"Median time, and speed-up over {' or '.join(baselines)}.  * fastest  = tied for fastest"
        )
    if any(map(_has_call_time, measured)):
        yield "A second line is the time of each call from Python, back to back."
    if measured:
        yield "roof: the least time that the hardware allows, as a share of the fastest impl's."


def _notes(row: Row) -> list[str]:
    return row["notes"].split(NOTE_SEPARATOR) if row["notes"] else []


def _whose(some: list[Row], rows: list[Row]) -> str:
    """Names `some` of the rows briefly."""
    labels = dict.fromkeys(row["label"] for row in some)
    if len(some) == sum(row["label"] in labels for row in rows) and len(labels) <= MOST_NAMED:
        return ", ".join(labels)
    named = ", ".join(f"{row['label']} ({row['case']})" if row["case"] else row["label"] for row in some)
    if len(some) <= MOST_NAMED and len(named) <= MOST_NAMING_WIDTH:
        return named
    return f"{len(some)} row{'s' * (len(some) > 1)}" + (
        f" of {', '.join(labels)}" if len(labels) <= MOST_NAMED else ""
    )


def _footnote(console: Console, mark: str, text: str, style: str) -> None:
    # The terminal wraps it, so that a reason stays one line for whatever reads the output.
    console.print(Text(f"{mark} {printable(text)}", style), soft_wrap=True)
