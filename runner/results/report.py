"""The `report` command: stored runs as tables, and as a page."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import UsageError
from runner.results import escape, frame, history, markdown, query, table, text
from runner.results.frame import Results
from runner.results.grid import Grid
from runner.results.rows import KEY, Row
from runner.results.store import Run


@dataclass(frozen=True)
class Request:
    sources: Sequence[str]
    format: str
    where: Sequence[str]
    columns: Sequence[str]
    pivot: Sequence[str]
    index: Sequence[str]
    value: str
    html: str | None


def main(request: Request) -> int:
    # `outputs/*` names the newest run twice, once as `latest`.
    sources = {Path(source).resolve(): source for source in reversed(request.sources)}
    runs = history.in_order([frame.read(source) for source in reversed(sources.values())])
    rows = [row | {"run": results.name} for results in runs for row in frame.records(results.rows)]
    if not rows:
        raise UsageError(
            f"there are no rows in {', '.join(request.sources)}; `resume` measures what a run lacks"
        )
    for results in runs:
        if results.rows.duplicated(list(KEY)).any():  # a table would show only the last of them
            raise UsageError(f"{results.name} holds the rows of several runs; name the runs themselves")
    rows = query.where(query.flattened(rows), request.where)
    selection = _selection(rows, request)
    if request.html:
        _write_page(Path(request.html).expanduser(), rows, runs, request.where)
    elif runs[-1].folder and not request.where:
        try:
            _write_page(runs[-1].folder / (frame.HISTORY if runs[1:] else frame.REPORT), rows, runs, ())
        except UsageError as error:
            print(f"warning: {error}; --html FILE writes the page elsewhere", file=sys.stderr)

    if selection and request.format == "csv":
        sys.stdout.write(
            escape.as_csv(selection.heads, ([*map(_csv_cell, line)] for line in selection.lines))
        )
    elif selection and request.format == "json":
        lines = (dict(zip(selection.heads, map(_finite, line), strict=True)) for line in selection.lines)
        print("[\n" + ",\n".join(map(json.dumps, lines)) + "\n]")
    elif selection:
        _print([query.as_grid(selection)], (), request.format)
    elif runs[1:]:
        _print(history.tables(rows, runs), history.LEGEND, request.format)
    elif request.format == "markdown":
        print("\n\n".join(markdown.of_run(rows)))
    else:
        table.show(rows, text.console())
    return 0


def _selection(rows: list[Row], request: Request) -> query.Selection | None:
    """None for the tables that a person reads by default."""

    def named(flag: str, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(query.column(name, rows, flag) for name in names))

    if request.pivot:
        across, down = named("--pivot", request.pivot), named("--index", request.index)
        selection = query.pivot(rows, across, down, query.column(request.value, rows, "--value"))
        if selection.crowded:
            crowded = text.counted(selection.crowded, "cell")
            print(f"warning: several rows share {crowded}; a number there is their median", file=sys.stderr)
        return selection
    if request.columns or request.format in ("csv", "json"):
        return query.select(rows, named("--columns", request.columns) or list(rows[0]))
    return None


def _write_page(path: Path, rows: list[Row], runs: list[Results], conditions: Sequence[str]) -> None:
    from runner.results import page  # not before a mistake is reported

    html = page.of_history(rows, runs, conditions) if runs[1:] else page.of_run(rows, runs[0], conditions)
    Run(path.parent).write(path.name, html)
    print(f"Page: {path}", file=sys.stderr)


def _print(grids: Iterable[Grid], legend: Sequence[str], form: str) -> None:
    if form == "markdown":
        print("\n\n".join([*map(markdown.of_grid, grids), *map(escape.markdown, legend)]))
        return
    console = text.console()
    for grid in grids:
        table.show_grid(grid, console)
    for line in legend:
        console.print(line, style="dim")


def _csv_cell(value: Any) -> Any:
    return text.compact(value) if isinstance(value, list | dict) else value


def _finite(value: Any) -> Any:
    """JSON has no infinity, and no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
