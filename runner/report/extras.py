"""The tables that follow a sweep's own: an op's further figures, its matrices, and profiles."""

from collections.abc import Iterator
from typing import Any

from runner.core.rows import Row, case_of, compact, grouped, standing
from runner.report.grid import Cell, Grid
from runner.report.text import describe_cases, duration, significant, with_case_names

MOST_FIGURES = 6
_PREFIXES = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))


def tables(rows: list[Row]) -> list[Grid]:
    return [*figure_tables(rows), *matrices(rows)]


def figure_tables(rows: list[Row]) -> Iterator[Grid]:
    """One for each op that has `metrics`, with the figures of each case's fastest impl that has any."""
    having = (row for row in rows if row["status"] == "ok" and not row["matrix"] and row["metrics"])
    for (op, device), its in grouped(having, lambda row: (row["op"], row["device"])).items():
        chosen = [min(case, key=standing) for case in grouped(its, case_of).values()]
        figures = [row["metrics"] for row in chosen]
        names = list(dict.fromkeys(name for one in figures for name in one))[:MOST_FIGURES]
        lines = [
            [Cell(what), Cell(row["label"]), *(Cell(_short(one.get(name, ""))) for name in names)]
            for row, what, one in zip(chosen, describe_cases(chosen)[1], figures, strict=True)
        ]
        heads = [name.replace("_", " ").replace(" ", "\n", 1) for name in names]
        yield Grid(f"{op} {device}", ["", "impl", *heads], lines)


def matrices(rows: list[Row]) -> Iterator[Grid]:
    """GB/s over the two shape fields that an op's `matrix` names. Skipped rows leave gaps."""
    found: dict[tuple[str, ...], tuple[Row, dict[tuple[str, str], Row]]] = {}
    for row in rows:
        if row["matrix"] and row["status"] != "skipped":
            down, across = (str(row["shape"].get(field, "")) for field in row["matrix"])
            rest = row | {"shape": {name: n for name, n in row["shape"].items() if name not in row["matrix"]}}
            found.setdefault((*case_of(rest), row["label"]), (rest, {}))[1][down, across] = row
    for rest, cells in found.values():
        downs, acrosses = (sorted({pair[side] for pair in cells}, key=_natural) for side in (0, 1))
        down, across = rest["matrix"]
        yield Grid(
            f"{describe_cases([rest])[0]} {rest['label']}, GB/s",
            ["", *(f"{across}={value}" for value in acrosses)],
            [
                [Cell(f"{down}={value}"), *(_rate(cells.get((value, one))) for one in acrosses)]
                for value in downs
            ],
        )


def profiles(rows: list[Row]) -> Iterator[tuple[Grid, str]]:
    """For each profiled row, its longest entries, and the path of its trace in the run's folder."""
    if not any(row["profile"] for row in rows):
        return
    for row in with_case_names(rows):
        if not row["profile"]:
            continue
        profile = row["profile"]
        total = profile["total_us"]
        lines = [
            [
                Cell(entry["name"], "code"),
                Cell(str(entry["calls"])),
                Cell(duration(entry["us"])),
                Cell(f"{entry['us'] / total:.0%}" if total else ""),
            ]
            for entry in profile["top"]
        ]
        whose = f"{row['label']} ({row['case']})" if row["case"] else row["label"]
        title = f"Profile of {whose}: {duration(total)} in {profile['of']}"
        yield Grid(title, [profile["of"], "calls", "time", "share"], lines), profile["trace"]


def _natural(value: str) -> tuple[float, str]:
    return (float(value), "") if value.isdecimal() else (-1, value)


def _rate(row: Row | None) -> Cell:
    if row is None or row["status"] != "ok":
        return Cell(row["status"], "failed") if row else Cell()
    return Cell("~" * bool(row["notes"]) + significant(row["gb_per_s"] or 0))


def _short(value: Any) -> str:
    if type(value) not in (int, float):
        return compact(value)
    for prefix, size in _PREFIXES:
        if abs(value) >= 0.9995 * size:
            return f"{significant(value / size)} {prefix}"
    return f"{value:.3g}"
