"""A row as files and DataFrames hold it: every column is text or a number."""

import json
import math
from typing import Any

from runner.core import rows
from runner.core.rows import FIGURES, MAPPINGS, Row
from runner.results import migrate

WHOLE = ("samples", "peak_bytes", "kernels", "repeat", "repeats")
_SEPARATORS = {"notes": "; ", "manual_code": " "}
_BLANK_IF_EMPTY = ("matrix", "profile")


def encode(row: Row) -> Row:
    return {name: _encode(name, value) for name, value in row.items()}


def decode(stored: Row) -> Row:
    """A column that is missing is blank. One that is damaged is a `ValueError`."""
    return migrate.row_to_current(
        rows.blank() | {name: _decode(name, value) for name, value in stored.items()}
    )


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
        if value in (None, "") or not math.isfinite(number := float(value)):
            return None
        return round(number) if name in WHOLE else number
    if name in _SEPARATORS:
        return list(filter(None, (value or "").split(_SEPARATORS[name])))
    if name in MAPPINGS or name == "matrix":
        try:
            return [*json.loads(value or "[]")] if name == "matrix" else {**json.loads(value or "{}")}
        except (ValueError, TypeError):
            raise ValueError(f"the {name} is not a JSON {'list' if name == 'matrix' else 'object'}") from None
    return value if isinstance(value, list) else "" if value is None else str(value)
