"""A run's tables as a piece of HTML, which takes its look from the notebook that shows it."""

from collections.abc import Iterable
from html import escape

from runner.core.rows import Row
from runner.report import extras, footnotes, times
from runner.report.grid import Cell, Grid

_STYLES = {"winner": "color:#12a184;font-weight:bold", "tie": "color:#12a184", "failed": "color:#d6453d"}


def of_run(rows: list[Row], more: Iterable[Grid] = ()) -> str:
    grids = [
        *times.grids(rows, footnotes.numbers(rows), times.MOST_CONFIGS),
        *extras.tables(rows),
        *(grid for grid, _ in extras.profiles(rows)),
        *more,
    ]
    notes = [*footnotes.legend(rows), *(f"{mark} {text}" for mark, text, _ in footnotes.footnotes(rows))]
    return f"{''.join(map(_table, grids))}<p><small>{'<br>'.join(map(escape, notes))}</small></p>"


def _table(grid: Grid) -> str:
    heads = "".join(f"<th>{escape(head)}</th>" for head in grid.heads)
    lines = "".join(f"<tr>{''.join(map(_cell, line))}</tr>" for line in grid.lines)
    return f"<p><b>{escape(grid.title)}</b></p><table><thead><tr>{heads}</tr></thead>{lines}</table>"


def _cell(cell: Cell) -> str:
    text = "<br>".join(escape(one.line) for one in (cell, cell.below) if one)
    return f'<td style="{_STYLES.get(cell.kind, "")}" title="{escape(cell.tip)}">{text}</td>'
