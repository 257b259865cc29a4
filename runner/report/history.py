"""Several runs in the order of time: a line for each impl on each case, and a column for each run."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from runner.core.rows import Row, grouped, key_of
from runner.report.grid import Cell, Grid
from runner.report.text import EDITED_MARK, counted, describe_cases, duration
from runner.report.times import details, unmeasured
from runner.results.runs import Results

LEGEND = (
    "Median time in each run, and its change from the first run that measured it to the last.",
    "Separate runs differ by noise too: the compare command says whether a change is real.",
)

Track = dict[int, Row]  # one impl on one case, by the run's number


def started(results: Results) -> datetime | None:
    try:
        return datetime.fromisoformat(results.record["started"]).astimezone(None)
    except (KeyError, TypeError, ValueError):
        return None


def in_order(runs: Sequence[Results]) -> list[Results]:
    """Oldest first. A CSV file has no date, so with one the order stays as it was given."""
    dates = [date for date in map(started, runs) if date]
    if len(dates) < len(runs):
        return list(runs)
    return [runs[place] for place in sorted(range(len(runs)), key=dates.__getitem__)]


def tracks(rows: list[Row], runs: Sequence[Results]) -> dict[tuple[str, str], list[Track]]:
    """By op and device. A row's `run` is the name of one of `runs`, which are numbered from 1."""
    numbers = {results.name: number for number, results in enumerate(runs, 1)}
    return {
        place: [{numbers[row["run"]]: row for row in track} for track in grouped(its, key_of).values()]
        for place, its in grouped(rows, lambda row: (row["op"], row["device"])).items()
    }


def times(track: Track) -> dict[int, float]:
    return {number: row["time_us"] for number, row in track.items() if row["status"] == "ok"}


def change(track: Track) -> float | None:
    """The last time over the first."""
    measured = list(times(track).values())
    return measured[-1] / measured[0] if len(measured) > 1 else None


def runs_table(rows: list[Row], runs: Sequence[Results]) -> Grid:
    by_run = grouped(rows, lambda row: row["run"])
    lines = []
    for number, results in enumerate(runs, 1):
        its, commit = by_run.get(results.name, []), results.record.get("git_commit") or ""
        cells = (
            f"#{number}",
            results.name,
            str(results.record.get("started", ""))[:16].replace("T", " "),
            commit[:8] + "-dirty" * commit.endswith("-dirty"),
            "; ".join(dict.fromkeys(row["hardware"] for row in its)),
            counted(len(its), "row"),
        )
        lines.append([*map(Cell, cells)])
    return Grid("", ["run", "name", "started", "commit", "hardware", "size"], lines, 5)


def table(some: list[Track]) -> Grid:
    """Runs that have none of the tracks are left out."""
    numbers = sorted({number for track in some for number in track})
    firsts = [next(iter(track.values())) for track in some]
    title, names = describe_cases(firsts)
    lines = [
        [
            Cell(name),
            Cell(first["label"]),
            *(_cell(track[number]) if number in track else Cell() for number in numbers),
            Cell("" if (ratio := change(track)) is None else f"{ratio - 1:+.1%}"),
        ]
        for track, first, name in zip(some, firsts, names, strict=True)
    ]
    return Grid(title, ["", "impl", *(f"#{number}" for number in numbers), "change"], lines, 2)


def tables(rows: list[Row], runs: Sequence[Results]) -> Iterator[Grid]:
    yield runs_table(rows, runs)
    yield from map(table, tracks(rows, runs).values())


def _cell(row: Row) -> Cell:
    if row["status"] != "ok":
        return unmeasured(row)
    return Cell(EDITED_MARK * bool(row["manual_code"]) + duration(row["time_us"]), tip=details(row))
