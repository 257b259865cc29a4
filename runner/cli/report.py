"""The `report` command: stored runs as tables, and as a page."""

import argparse
import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from runner.cli import say
from runner.cli.parser import Parser
from runner.core.errors import UsageError
from runner.core.rows import Row, compact, key_of
from runner.report import history, markdown, terminal, text, tuning
from runner.report.grid import Grid
from runner.report.selection import as_grid
from runner.results import csv_file, query, tuned
from runner.results.runs import Results, read
from runner.results.store import HISTORY, REPORT, Run
from runner.system.collector import without_collecting


@without_collecting()
def main(argv: list[str]) -> int:
    request = _parse(argv)
    # `outputs/*` names the newest run twice, once as `latest`.
    sources = {Path(source).resolve(): source for source in reversed(request.RUN)}
    runs = history.in_order([read(source) for source in reversed(sources.values())])
    rows = [row | {"run": results.name} for results in runs for row in results.rows]
    if not rows:
        raise UsageError(f"there are no rows in {', '.join(request.RUN)}; `resume` measures what a run lacks")
    for results in runs:
        if len(set(map(key_of, results.rows))) < len(
            results.rows
        ):  # a table would show only the last of them
            raise UsageError(f"{results.name} holds the rows of several runs; name the runs themselves")
    selection = None
    if request.where or request.pivot or request.columns or request.format in ("csv", "json"):
        flat = query.flattened(rows)
        typed = dict(zip(map(id, flat), rows, strict=True))
        flat = query.where(flat, request.where)
        rows, selection = [typed[id(row)] for row in flat], _selection(flat, request)
    if request.html:
        _write_page(Path(request.html).expanduser(), rows, runs, request.where)
    elif runs[-1].folder and not request.where:
        try:
            _write_page(runs[-1].folder / (HISTORY if runs[1:] else REPORT), rows, runs, ())
        except UsageError as error:
            say(f"warning: {error}; --html FILE writes the page elsewhere")

    if selection and request.format == "csv":
        sys.stdout.write(
            csv_file.as_csv(selection.heads, ([*map(_csv_cell, line)] for line in selection.lines))
        )
    elif selection and request.format == "json":
        lines = (dict(zip(selection.heads, map(_finite, line), strict=True)) for line in selection.lines)
        print("[\n" + ",\n".join(map(json.dumps, lines)) + "\n]")
    elif selection:
        _print([as_grid(selection)], (), request.format)
    elif runs[1:]:
        _print(history.tables(rows, runs), history.LEGEND, request.format)
    else:
        _print_run(rows, runs[0], request)
    return 0


def _print_run(rows: list[Row], results: Results, request: argparse.Namespace) -> None:
    winners, searches = results.winners, results.searches
    if request.where:
        winners = tuned.of_rows(winners, rows)
        searches = {key: searches[key] for key in map(tuned.search_of, winners) if key in searches}
    if request.format == "markdown":
        print("\n\n".join([*markdown.of_run(rows), *map(markdown.of_grid, tuning.tables(winners))]))
    else:
        terminal.show(rows, console := terminal.console(sys.stdout))
        terminal.show_tuning(winners, searches, console)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="python -m runner report",
        description="Print stored rows, and draw their page again. Several runs make a history.",
        epilog="A NAME is a column, or a field of shape, params or metrics, such as shape.rows.",
    )
    parser.add_argument("RUN", nargs="+", help="a run's folder, or its summary.json or results.csv")
    parser.add_argument("--format", choices=["table", "csv", "json", "markdown"], default="table")
    parser.add_argument(
        "--where", action="append", default=[], metavar="TEST", help="NAME=A,B, or with != < <= > >= or ~"
    )
    for flag, does in (
        ("--columns", "print these alone, a line for each row"),
        ("--pivot", "make a column of each value of these"),
        ("--index", "with --pivot: a line for each value of these (default: all that tell cases apart)"),
    ):
        parser.add_argument(flag, type=_names, action="extend", default=[], metavar="NAME,...", help=does)
    parser.add_argument(
        "--value", metavar="NAME", help="with --pivot: what the cells hold (default: time_us)"
    )
    parser.add_argument("--html", metavar="FILE", help="write the page here, and not in the run's folder")
    given = parser.read(argv)
    if given.pivot and given.columns:
        raise UsageError("--columns does not go with --pivot; use --index and --value")
    if not given.pivot and (given.index or given.value):
        raise UsageError(f"{'--index' if given.index else '--value'} needs --pivot")
    if given.html is not None and not given.html.lower().endswith((".html", ".htm")):
        raise UsageError(f"--html needs a file name that ends in .html, not '{given.html}'")
    return given


def _names(typed: str) -> list[str]:
    if not (names := [name.strip() for name in typed.split(",") if name.strip()]):
        raise argparse.ArgumentTypeError("expected names, with commas between")
    return names


def _selection(rows: list[Row], request: argparse.Namespace) -> query.Selection | None:
    """None for the tables that a person reads by default."""

    def named(flag: str, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(query.column(name, rows, flag) for name in names))

    if request.pivot:
        across, down = named("--pivot", request.pivot), named("--index", request.index)
        selection = query.pivot(rows, across, down, query.column(request.value or "time_us", rows, "--value"))
        if selection.crowded:
            crowded = text.counted(selection.crowded, "cell")
            say(f"warning: several rows share {crowded}; a number there is their median")
        return selection
    if request.columns or request.format in ("csv", "json"):
        return query.select(rows, named("--columns", request.columns) or list(rows[0]))
    return None


def _write_page(path: Path, rows: list[Row], runs: list[Results], conditions: Sequence[str]) -> None:
    from runner.report import page  # not before a mistake is reported

    html = page.of_history(rows, runs, conditions) if runs[1:] else page.of_run(rows, runs[0], conditions)
    Run(path.parent).write(path.name, html)
    say(f"Page: {path}")


def _print(grids: Iterable[Grid], legend: Sequence[str], form: str) -> None:
    if form == "markdown":
        print("\n\n".join([*map(markdown.of_grid, grids), *map(markdown.markdown, legend)]))
        return
    console = terminal.console(sys.stdout)
    for grid in grids:
        terminal.show_grid(grid, console)
    for line in legend:
        console.print(line, style="dim")


def _csv_cell(value: Any) -> Any:
    return compact(value) if isinstance(value, list | dict) else value


def _finite(value: Any) -> Any:
    """JSON has no infinity, and no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
