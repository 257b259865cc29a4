"""The answer to a query as a table of text."""

from typing import Any

from runner.core.rows import FIGURES
from runner.report.grid import Cell, Grid
from runner.report.text import duration, significant, size, times_as_fast
from runner.results.query import Selection, is_figure, is_number, plain


def as_grid(selection: Selection) -> Grid:
    lines = [
        [Cell(_shown(field, value)) for field, value in zip(selection.fields, line, strict=True)]
        for line in selection.lines
    ]
    worded = tuple(place for place, field in enumerate(selection.fields) if not is_figure(field))
    return Grid(selection.title, selection.heads, lines, selection.naming, worded)


def _shown(field: str, value: Any) -> str:
    """Figures are rounded, and get their units."""
    if not (is_figure(field) and is_number(value)) or field == "samples":
        return plain(value)
    if field in FIGURES and field.endswith("_us"):
        return duration(value)
    if field.startswith("speedup"):
        return times_as_fast(value)
    if field == "peak_bytes":
        return size(value)
    if field == "roof_fraction":
        return f"{value:.0%}"
    return significant(value) if 0.1 <= abs(value) < 1e6 else f"{value:.3g}"
