"""The tables that follow a sweep's own: an op's further figures, and its matrices."""

import json
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from runner.results.rows import CASE, Row, standing
from runner.results.text import describe_cases, printable, significant

MOST_FIGURES = 6
_PREFIXES = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))


def figure_tables(rows: list[Row]) -> Iterator[Table]:
    """One for each op that has `metrics`, with the figures of each case's fastest impl that has any."""
    by_op: dict[tuple[str, str], dict[tuple[str, ...], Row]] = {}
    for row in rows:
        if row["status"] == "ok" and json.loads(row["metrics"] or "{}"):
            fastest, case = (
                by_op.setdefault((row["op"], row["device"]), {}),
                tuple(row[name] for name in CASE),
            )
            fastest[case] = min(fastest.get(case, row), row, key=standing)
    for (op, device), cases in by_op.items():
        chosen = list(cases.values())
        figures = [json.loads(row["metrics"]) for row in chosen]
        names = list(dict.fromkeys(name for one in figures for name in one))[:MOST_FIGURES]
        table = _table(
            f"{op} {device}", ["impl", *(name.replace("_", " ").replace(" ", "\n", 1) for name in names)]
        )
        for row, what, one in zip(chosen, describe_cases(chosen)[1], figures, strict=True):
            cells = [_short(one.get(name, "")) for name in names]
            table.add_row(*map(Text, [what, printable(row["label"]), *cells]))
        yield table


def matrices(rows: list[Row]) -> Iterator[Table]:
    """GB/s over the two shape fields that an op's `matrix` names. Skipped rows leave gaps."""
    found: dict[tuple[str, ...], tuple[Row, dict[tuple[str, str], Row]]] = {}
    for row in rows:
        if row["matrix"] and row["status"] != "skipped":
            shape = json.loads(row["shape"])
            down, across = (str(shape.pop(field, "")) for field in json.loads(row["matrix"]))
            rest = row | {"shape": json.dumps(shape)}
            found.setdefault(tuple(rest[name] for name in (*CASE, "label")), (rest, {}))[1][down, across] = (
                row
            )
    for rest, cells in found.values():
        downs, acrosses = (sorted({pair[side] for pair in cells}, key=_natural) for side in (0, 1))
        down, across = json.loads(rest["matrix"])
        title = f"{describe_cases([rest])[0]} {rest['label']}, GB/s"
        table = _table(title, [f"{across}={value}" for value in acrosses])
        for value in downs:
            rates = [_rate(cells.get((value, one))) for one in acrosses]
            table.add_row(*map(Text, [printable(f"{down}={value}"), *rates]))
        yield table


def _table(title: str, heads: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column(Text(printable(title)), overflow="fold")
    for head in heads:
        table.add_column(Text("\n".join(map(printable, head.split("\n")))), justify="right", overflow="fold")
    return table


def _natural(value: str) -> tuple[float, str]:
    return (float(value), "") if value.isdecimal() else (-1, value)


def _rate(row: Row | None) -> str:
    if row is None or row["status"] != "ok":
        return str(row["status"]) if row else ""
    return "~" * bool(row["notes"]) + significant(row["gb_per_s"] or 0)


def _short(value: Any) -> str:
    if type(value) not in (int, float):
        return printable(value if isinstance(value, str) else json.dumps(value, separators=(",", ":")))
    for prefix, size in _PREFIXES:
        if abs(value) >= 0.9995 * size:
            return f"{significant(value / size)} {prefix}"
    return f"{value:.3g}"
