"""Tables as GitHub's Markdown."""

from collections.abc import Iterator

from runner.results import extras, footnotes, times
from runner.results.escape import markdown, markdown_table
from runner.results.grid import Cell, Grid
from runner.results.rows import Row


def of_run(rows: list[Row]) -> Iterator[str]:
    """What the terminal shows, a paragraph at a time."""
    main = times.grids([row for row in rows if not row["matrix"]], footnotes.numbers(rows))
    yield from map(of_grid, (*main, *extras.figure_tables(rows), *extras.matrices(rows)))
    yield from map(markdown, footnotes.legend(rows))
    if notes := [f"- {markdown(f'{mark} {text}')}" for mark, text, _ in footnotes.footnotes(rows)]:
        yield "\n".join(notes)
    for grid, trace in extras.profiles(rows):
        yield of_grid(grid)
        yield markdown(f"Trace, in the run's folder: {trace}")


def of_grid(grid: Grid) -> str:
    table = markdown_table(
        [*map(markdown, grid.heads)], ([*map(_cell, line)] for line in grid.lines), grid.aligned_left
    )
    return f"### {markdown(grid.title)}\n\n{table}" if grid.title else table


def _cell(cell: Cell) -> str:
    return "<br>".join(markdown(" ".join(one.line.split())) for one in (cell, cell.below) if one)
