"""A row as files and DataFrames hold it: every column is text or a number."""

import functools
import json
import math
from typing import Any

from runner.core.rows import COLUMNS, FIGURES, LISTS, MAPPINGS, Row, StoredMapping
from runner.results import migrate

WHOLE = ("samples", "peak_bytes", "kernels", "repeat", "repeats")
_SEPARATORS = {"notes": "; ", "manual_code": " "}
_BLANK_IF_EMPTY = ("matrix", "profile", "step")
_BLANK: Row = dict.fromkeys(COLUMNS, "")
# The type in which a column is stored as it is used, where that is not text.
_UNCHANGED = dict.fromkeys(FIGURES, float) | dict.fromkeys(WHOLE, int) | dict.fromkeys((*MAPPINGS, *LISTS))


def encode(row: Row) -> Row:
    return {name: _encode(name, value) for name, value in row.items()}


def decode(stored: Row) -> Row:
    """A column that is missing is blank. One that is damaged is a `ValueError`."""
    row = _BLANK | stored
    for name, value in row.items():
        kind = type(value)
        if kind is not _UNCHANGED.get(name, str) or (kind is float and not math.isfinite(value)):
            row[name] = _decode(name, value)
    return migrate.row_to_current(row)


def _encode(name: str, value: Any) -> Any:
    if name in _SEPARATORS:
        return _SEPARATORS[name].join(value)
    if name in _BLANK_IF_EMPTY:
        return json.dumps(value) if value else ""
    if name in MAPPINGS:
        return json.dumps(value, sort_keys=name in ("shape", "params", "settings"), default=str)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _decode(name: str, value: Any) -> Any:
    if name in FIGURES or name in WHOLE:
        try:
            if value in (None, "") or not math.isfinite(number := float(value)):
                return None
        except ValueError:
            cause = "has a comma, as a spreadsheet may save it" if "," in value else "is not a number"
            raise ValueError(f"the {name} '{value}' {cause}") from None
        return round(number) if name in WHOLE else number
    if name in _SEPARATORS:
        return list(filter(None, (value or "").split(_SEPARATORS[name])))
    if name in MAPPINGS or name == "matrix":
        try:
            return _mapping(value or "{}") if name in MAPPINGS else [*json.loads(value)] if value else []
        except (ValueError, TypeError):
            raise ValueError(f"the {name} is not a JSON {'list' if name == 'matrix' else 'object'}") from None
    return value if isinstance(value, list) else "" if value is None else str(value)


@functools.lru_cache(maxsize=1 << 10)
def _mapping(text: str) -> StoredMapping:
    return StoredMapping({**json.loads(text)})
