"""Tables on the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.table import Table
from rich.text import Text

from runner.core.rows import Row
from runner.report import extras, footnotes, prediction, times, tuning
from runner.report.grid import Cell, Grid
from runner.report.text import printable
from runner.results.tuned import Record

PIPED_WIDTH = 100
# rich takes a millisecond to lay out each line of a table, so a longer one is only aligned.
MOST_LAID_OUT = 500
MOST_UNSPLIT = 7  # columns
IMPL_WIDTH = 18  # a time, a speed-up, the marks and the padding
OTHER_WIDTH = 28  # the least for the case and the roofline
_STYLES = {"winner": "bold green", "tie": "green", "failed": "bold red", "quiet": "dim"}
_FOOTNOTE_STYLES = {"skipped": "", "failed": "red", "warning": "yellow", "edited": "magenta"}


def console(file: IO[str]) -> Console:
    """Plain text unless `file` is a terminal. What users have named is never read as markup."""
    return Console(
        file=file, width=None if file.isatty() else PIPED_WIDTH, force_terminal=file.isatty(),
        force_jupyter=False, markup=False, emoji=False, highlight=False,
    )  # fmt: skip


def show(rows: list[Row], console: Console) -> None:
    """The one table of a sweep, and all that goes with it."""
    if main := list(times.grids(rows, footnotes.numbers(rows), times.MOST_CONFIGS)):
        if sum(len(grid.lines) for grid in main) <= MOST_LAID_OUT:
            _print(_joined(main, console.width), console)
        else:
            for grid in main:
                _show_long(grid, console)
    for grid in extras.tables(rows):
        show_grid(grid, console)

    # The terminal wraps these, so that a reason stays one line for whatever reads the output.
    for line in footnotes.legend(rows):
        console.print(Text(printable(line), style="dim"))
    for mark, text, kind in footnotes.footnotes(rows):
        console.print(Text(f"{mark} {printable(text)}", _FOOTNOTE_STYLES[kind]), soft_wrap=True)
    for grid, trace in extras.profiles(rows):
        _show_profile(grid, trace, console)
    for grids, sentences in prediction.parts(rows):
        console.print()
        for grid in grids:
            show_whole(grid, console)
        for sentence in sentences:
            console.print(Text(printable(sentence)), soft_wrap=True)


def show_tuning(entries: list[Record], searches: dict[str, list[Record]], console: Console) -> None:
    for line in (*tuning.failures(searches), *tuning.unfinished(entries, searches)):
        console.print(Text(printable(line), "yellow"), soft_wrap=True)
    if entries:
        console.print()
    for grid in tuning.tables(entries):
        console.print(Text(printable(grid.title), "bold"), soft_wrap=True)
        lines = [
            ([printable(cell.text) for cell in line], _STYLES[line[grid.naming - 1].kind])
            for line in grid.lines
        ]
        show_table(list(map(printable, grid.heads)), lines, grid.aligned_left, console)


def show_grid(grid: Grid, console: Console) -> None:
    """Columns that do not fit continue below."""
    if len(grid.lines) > MOST_LAID_OUT:
        _show_long(grid, console)
        return
    heads = list(grid.heads)
    if not heads[0]:
        heads[0] = grid.title
    elif grid.title:
        console.print(Text(printable(grid.title), "bold"), soft_wrap=True)
    for places in _fitting(grid, console.width):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for place in places:
            head = Text("\n".join(map(printable, heads[place].split("\n"))))
            table.add_column(head, justify="left" if grid.aligned_left[place] else "right", overflow="fold")
        for line in grid.lines:
            table.add_row(*(_text(line[place]) for place in places))
        _print(table, console)


def show_whole(grid: Grid, console: Console) -> None:
    """Its words fold, so that its figures stay side by side."""
    if grid.title:
        console.print(Text(printable(grid.title), "bold"), soft_wrap=True)
    if len(grid.lines) > MOST_LAID_OUT or len(grid.heads) > MOST_UNSPLIT:
        show_grid(replace(grid, title=""), console)
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for head, is_left in zip(grid.heads, grid.aligned_left, strict=True):
        table.add_column(
            printable(head), justify="left" if is_left else "right", overflow="fold", no_wrap=not is_left
        )
    for line in grid.lines:
        table.add_row(*map(_text, line))
    _print(table, console)


def show_table(
    heads: Sequence[str], lines: Sequence[tuple[Sequence[str], str]], left: Sequence[bool], console: Console
) -> None:
    """Lines of text, each with its style. The first two columns fold where the table is too wide."""
    if len(lines) > MOST_LAID_OUT:
        _show_aligned([(heads, "bold"), *lines], left, console)
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for place, head in enumerate(heads):
        table.add_column(head, justify="left" if left[place] else "right", overflow="fold", no_wrap=place > 1)
    for cells, style in lines:
        table.add_row(*map(Text, cells), style=style)
    _print(table, console)


def _show_long(grid: Grid, console: Console) -> None:
    console.print(Text(printable(grid.title), "bold"), soft_wrap=True)
    lines = [(list(map(printable, grid.heads)), "bold")]
    for line in grid.lines:
        lines.append(([printable(cell.line) for cell in line], ""))
        if any(cell.below for cell in line):
            lines.append(([cell.below.line if cell.below else "" for cell in line], "dim"))
    _show_aligned(lines, grid.aligned_left, console)


def _show_aligned(lines: Sequence[tuple[Sequence[str], str]], left: Sequence[bool], console: Console) -> None:
    """Columns as wide as their widest cells, with nothing folded."""
    widths = [max(map(cell_len, set(column))) for column in zip(*(cells for cells, _ in lines), strict=True)]

    def padded(cell: str, width: int, is_left: bool) -> str:
        width += 0 if cell.isascii() else len(cell) - cell_len(cell)
        return cell.ljust(width) if is_left else cell.rjust(width)

    texts = ((("  ".join(map(padded, cells, widths, left))).rstrip(), style) for cells, style in lines)
    console.file.writelines(
        f"{Style.parse(style).render(text) if style and console.is_terminal else text}\n"
        for text, style in texts
    )
    console.print()


def _fitting(grid: Grid, width: int) -> Iterator[list[int]]:
    """The columns of each part of a table. All parts begin with those that name the lines."""

    def needed(place: int) -> int:
        texts = [*grid.heads[place].split("\n"), *(line[place].line for line in grid.lines)]
        return min(max(map(len, texts)), OTHER_WIDTH) + 2

    naming = list(range(grid.naming))
    room = left = max(width - sum(map(needed, naming)), width // 3)
    part: list[int] = []
    for place in range(grid.naming, len(grid.heads)):
        if part and needed(place) > left:
            yield naming + part
            part, left = [], room
        part.append(place)
        left -= needed(place)
    yield naming + part


def _joined(grids: list[Grid], width: int) -> Table:
    """The main tables as one, so that their columns line up. Impls that do not fit continue below."""
    columns = min(max(len(grid.heads) - 2 for grid in grids), max(1, (width - OTHER_WIDTH) // IMPL_WIDTH))
    table = Table(
        box=box.HORIZONTALS, show_header=False, pad_edge=False, show_edge=False, collapse_padding=True
    )
    table.add_column(overflow="fold")
    for _ in range(columns + 1):
        table.add_column(justify="right", overflow="fold", min_width=5, max_width=IMPL_WIDTH - 1)

    def part(line: list[Cell], start: int) -> Iterator[Text]:
        name, *impls, roof = line
        shown = impls[start : start + columns]
        return map(_text, [name, *shown, *[Cell()] * (columns - len(shown)), Cell() if start else roof])

    for grid in grids:
        heads = [*map(Cell, [grid.title, *grid.heads[1:]])]
        for start in range(0, len(heads) - 2, columns):
            table.add_row(*part(heads, start), style="bold", end_section=True)
            for line in grid.lines:
                table.add_row(*part(line, start))
            table.add_section()
    return table


def _show_profile(grid: Grid, trace: str, console: Console) -> None:
    """A line for each entry. The name comes last, cut to the terminal's width."""
    console.print()
    console.print(Text(printable(grid.title), "bold"), soft_wrap=True)
    for name, calls, time, share in grid.lines:
        line = f"{share.text:>6} {time.text:>9} {calls.text + 'x':>6}  {printable(name.text)}"
        console.print(Text(line), no_wrap=True, overflow="ellipsis")
    if trace:
        console.print(Text(printable(f"  trace, in the run's folder: {trace}"), "dim"), soft_wrap=True)


def _text(cell: Cell) -> Text:
    text = Text(printable(cell.line), _STYLES.get(cell.kind, ""))
    return Text.assemble(text, "\n", (cell.below.line, "dim")) if cell.below else text


def _print(table: Table, console: Console) -> None:
    """Without spaces at the ends of its lines."""
    lines = []
    for segments in console.render_lines(table, pad=False):
        lines.append(Text.assemble(*((segment.text, segment.style or "") for segment in segments)))
        lines[-1].rstrip()
    console.print(Text("\n").join(lines), soft_wrap=True)
    console.print()
