"""Words and numbers as tables show them."""

import math
from collections.abc import Sequence
from typing import Any

from runner.core.rows import Row, case_of, compact

MOST_TENSORS = 3  # of a list, that are shown one by one
EDITED_MARK = "!"  # of a row that ran edited code


def significant(value: float) -> str:
    """Three significant digits, without an exponent."""
    rounded = abs(float(f"{value:.3g}"))
    return f"{value:.{0 if rounded >= 100 else 1 if rounded >= 10 else 2 if rounded >= 0.1 else 3}f}"


def duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3), ("µs", 1.0)):
        if microseconds >= 0.9995 * size:
            return f"{significant(microseconds / size)} {unit}"
    return f"{significant(microseconds * 1e3)} ns"


def times_as_fast(ratio: float) -> str:
    return f"{significant(ratio)}x"


def size(count: float) -> str:
    """Of bytes, in powers of 1000 as in GB/s."""
    for unit, one in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * one:
            return f"{significant(count / one)} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Keeps a user's message from moving the terminal's cursor."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def describe_cases(rows: Sequence[Row]) -> tuple[str, list[str]]:
    """What the rows' cases have in common, and for each row what sets its case apart."""
    keys = list(map(case_of, rows))
    traits = [_traits(row) for row in dict(zip(keys, rows, strict=True)).values()]
    names = list(dict.fromkeys(name for one in traits for name in one))
    shared = {name for name in names if all(one.get(name) == traits[0].get(name) for one in traits)}

    def join(one: dict[str, str], common: bool) -> str:
        return printable(" ".join(word for name, word in one.items() if word and (name in shared) == common))

    own = dict(zip(dict.fromkeys(keys), (join(one, False) for one in traits), strict=True))
    return join(traits[0], True) if traits else "", [own[key] for key in keys]


def with_case_names(rows: Sequence[Row]) -> list[Row]:
    """Adds the column `case`: what sets each row's case apart."""
    return [row | {"case": name} for row, name in zip(rows, describe_cases(rows)[1], strict=True)]


def field_text(value: Any) -> str:
    """A tensor that a field describes shows its size, and what is unusual of its dtype and strides."""
    if isinstance(value, list) and any(isinstance(inner, dict) and "size" in inner for inner in value):
        return (
            f"[{','.join(map(field_text, value))}]"
            if len(value) <= MOST_TENSORS
            else counted(len(value), "tensor")
        )
    if isinstance(value, dict) and value.keys() == {"torch"}:
        return str(value["torch"])
    if not (isinstance(value, dict) and isinstance(size := value.get("size"), list)):
        return compact(value)
    strides = value.get("strides")
    layout = "" if not strides else ":T" if strides == [1, *size[:1]] else f":{','.join(map(str, strides))}"
    if strides and len(size) == 4 and strides == [math.prod(size[1:]), 1, size[1] * size[3], size[1]]:
        layout = ":NHWC"
    return f"{value.get('dtype', '')}({'x'.join(map(str, size))}){layout}"


def _traits(row: Row) -> dict[str, str]:
    def pairs(column: str) -> dict[str, str]:
        # A switch that is off, or a field with no value, goes without saying.
        words = {
            name: "" if value is None or value is False else f"{name}={field_text(value)}"
            for name, value in row[column].items()
        }
        return {f"{column}.{name}": word for name, word in words.items()}

    variant = "" if row["variant"] == "default" else row["variant"]
    head = {"op": row["op"], "variant": variant, "dtype": row["dtype"], "device": row["device"]}
    return head | pairs("shape") | pairs("settings")
