"""Rows filtered and pivoted on any column, or on any field within one."""

import logging
import math
import operator
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runner.core.errors import UsageError, suggest, unknown
from runner.core.rows import FIGURES, Row, compact, grouped
from runner.results import codec

_log = logging.getLogger(__name__)
NESTED = ("shape", "params", "metrics")
# With the fields of `shape` and `params`, these tell one row from another.
_IDENTITY = ("run", "op", "variant", "dtype", "device", "impl")
_CONDITION = re.compile(r"([^=!<>~]+)(==|!=|<=|>=|=|<|>|~)(.*)", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_LIST_COMMA = re.compile(r",(?![^\[{]*[\]}])")  # not one inside brackets


@dataclass(frozen=True)
class Selection:
    """Values under named columns, before any format."""

    heads: list[str]
    lines: list[list[Any]]
    fields: list[str]  # what each column holds, which says how to show it
    title: str = ""
    naming: int = 0  # how many columns name the line
    crowded: int = 0  # cells that stand for several rows


def flattened(rows: list[Row]) -> list[Row]:
    """As they are stored, and with a column such as `shape.cols` for each field that any row has."""
    nested = [
        {f"{column}.{name}": row[column][name] for column in NESTED for name in row[column]} for row in rows
    ]
    names = dict.fromkeys(name for fields in nested for name in fields)
    blank = dict.fromkeys(sorted(names, key=lambda name: NESTED.index(name.partition(".")[0])))
    return [codec.encode(row) | blank | fields for row, fields in zip(rows, nested, strict=True)]


def column(name: str, rows: list[Row], flag: str) -> str:
    """A field may go without its `shape.`, `params.` or `metrics.` where that leaves no doubt."""
    known, name = list(rows[0]), name.strip()
    if name in known:
        return name
    meant = [full for group in NESTED if (full := f"{group}.{name}") in known]
    if len(meant) > 1:
        raise UsageError(f"{flag}: '{name}' may be {' or '.join(meant)}; say which")
    if not meant:
        error = unknown(
            "column", name, [*known, *(one.partition(".")[2] for one in known if "." in one)], flag
        )
        raise error if ";" in str(error) else UsageError(f"{error}; choose from {', '.join(known)}")
    return meant[0]


def where(rows: list[Row], conditions: Sequence[str]) -> list[Row]:
    """The rows that meet every condition."""
    for condition in conditions:
        if not (parts := _CONDITION.fullmatch(condition)):
            raise UsageError(
                f"--where {condition}: expected a column, one of = != < <= > >= ~, and a value, "
                "such as impl=torch; a shell needs quotes around < and >"
            )
        name, sign, typed = column(parts[1], rows, "--where"), parts[2], parts[3].strip()
        if sign in _ORDERS:
            if (limit := _number(typed)) is None:
                raise UsageError(f"--where {condition}: {sign} needs a number, not '{typed}'")
            kept = [row for row in rows if is_number(row[name]) and _ORDERS[sign](row[name], limit)]
        elif sign == "~":
            kept = [row for row in rows if typed.lower() in plain(row[name]).lower()]
        else:
            wanted = [typed, *(one.strip() for one in _LIST_COMMA.split(typed))]
            kept = [row for row in rows if any(_equal(row[name], one) for one in wanted) != (sign == "!=")]
            if kept and not any(_equal(row[name], typed) for row in rows):
                for one in wanted[1:]:  # a misspelt value would lose its rows, or keep them, in silence
                    if not any(_equal(row[name], one) for row in rows):
                        _log.warning(f"--where {condition}: no row's {name} is '{one}'")
        if not kept:
            values = dict.fromkeys(plain(row[name]) for row in rows if row[name] not in (None, ""))
            hint = suggest(typed, values) if sign in ("=", "==") else ""
            raise UsageError(f"no row is left by --where {condition}{hint}")
        rows = kept
    return rows


def select(rows: list[Row], names: Sequence[str]) -> Selection:
    """A line for each row."""
    naming = next((place for place, name in enumerate(names) if is_figure(name)), len(names))
    return Selection([*names], [[row[name] for name in names] for row in rows], [*names], naming=naming)


def pivot(rows: list[Row], across: Sequence[str], down: Sequence[str], value: str) -> Selection:
    """A column for each value of `across`, and a line for each of `down`, or of all else that differs."""
    if both := [name for name in across if name in down]:
        raise UsageError(f"{both[0]} cannot be in both --pivot and --index")
    identity = [name for name in _IDENTITY if name in rows[0]]
    identity += [name for name in rows[0] if name.startswith(("shape.", "params."))]
    same = [name for name in identity if len({plain(row[name]) for row in rows}) == 1]
    columns = grouped(rows, lambda row: tuple(plain(row[name]) for name in across))
    if not down:
        down = [name for name in identity if name not in (*same, *across)]
        down = [name for name in down if not _follows(name, across, list(columns.values()))]

    lines, crowded = [], 0
    for its in grouped(rows, lambda row: tuple(plain(row[name]) for name in down)).values():
        cells = grouped(its, lambda row: tuple(plain(row[name]) for name in across))
        crowded += sum(len(cell) > 1 for cell in cells.values())
        values = [_one_value([row[value] for row in cells.get(key, [])]) for key in columns]
        lines.append([*(its[0][name] for name in down), *values])
    heads = [
        " ".join(_head(name, text, down) for name, text in zip(across, key, strict=True)) for key in columns
    ]
    shared = [name for name in same if name != "run" and rows[0][name] not in (None, "default")]
    title = " ".join(_head(name, plain(rows[0][name]), ()) for name in shared)
    fields = [*down, *[value] * len(heads)]
    return Selection(
        [*down, *heads], lines, fields, f"{value} of {title}" if title else value, len(down), crowded
    )


def _follows(name: str, across: Sequence[str], columns: list[list[Row]]) -> bool:
    """Whether a field only repeats what the columns say, as the cache mode does of the device."""
    if name.startswith("shape.") or name == "impl":
        may = ("label" if name == "impl" else "shape") in across
    else:
        may = name == "run" or (name.startswith("params.") and "run" not in across)
    return may and all(len({plain(row[name]) for row in its}) == 1 for its in columns)


def _head(name: str, text: str, taken: Sequence[str]) -> str:
    bare = name in (*_IDENTITY, "label", "status", "machine", "hardware") and text and text not in taken
    return text if bare else f"{name.partition('.')[2] or name}={text}"


def _one_value(values: list[Any]) -> Any:
    values = [value for value in values if value not in (None, "")]
    if len(values) < 2:
        return values[0] if values else None
    if all(map(is_number, values)):
        return statistics.median(values)
    return ", ".join(dict.fromkeys(map(plain, values)))


def _equal(value: Any, typed: str) -> bool:
    if is_number(value):
        return bool(value == _number(typed))
    if isinstance(value, str):
        return value == typed
    return plain(value).lower() == typed.replace(" ", "").lower()


def plain(value: Any) -> str:
    return "" if value is None else compact(value)


def _number(typed: str) -> float | None:
    try:
        number = float(typed)
    except ValueError:
        return None
    return None if math.isnan(number) else number


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_figure(name: str) -> bool:
    return name in FIGURES or name.startswith("metrics.")
