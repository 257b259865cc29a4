"""Tables as GitHub's Markdown."""

import re
from collections.abc import Iterable, Iterator, Sequence

from runner.core.rows import Row
from runner.report import extras, footnotes, prediction, times
from runner.report.grid import Cell, Grid
from runner.report.text import printable

# An underscore inside a word means nothing to Markdown. A bare address would become a link.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+](?=\s)", re.IGNORECASE
)


def markdown(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", printable(text).strip())
    return re.sub(r"^(\d+)([.)]\s)", r"\1\\\2", escaped)


def markdown_table(heads: Sequence[str], lines: Iterable[Sequence[str]], left: Iterable[bool]) -> str:
    """The cells are Markdown already. `left` says which columns are aligned left."""
    rule = ["---" if is_left else "--:" for is_left in left]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, rule, *lines))


def of_run(rows: list[Row]) -> Iterator[str]:
    """What the terminal shows, a paragraph at a time."""
    main = times.grids(rows, footnotes.numbers(rows))
    yield from map(of_grid, (*main, *extras.tables(rows)))
    yield from map(markdown, footnotes.legend(rows))
    if notes := [f"- {markdown(f'{mark} {text}')}" for mark, text, _ in footnotes.footnotes(rows)]:
        yield "\n".join(notes)
    for grid, trace in extras.profiles(rows):
        yield of_grid(grid)
        if trace:
            yield markdown(f"Trace, in the run's folder: {trace}")
    for grids, sentences in prediction.parts(rows):
        yield from (*map(of_grid, grids), *map(markdown, sentences))


def of_grid(grid: Grid) -> str:
    table = markdown_table(
        [*map(markdown, grid.heads)], ([*map(_cell, line)] for line in grid.lines), grid.aligned_left
    )
    return f"### {markdown(grid.title)}\n\n{table}" if grid.title else table


def _cell(cell: Cell) -> str:
    return "<br>".join(markdown(" ".join(one.line.split())) for one in (cell, cell.below) if one)
