"""CSV in which a name or a message stays text when a spreadsheet opens it."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from runner.core.errors import UsageError

# The quotes are part of it so that a text that began with one comes back with it.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
# Those that a terminal would act on, apart from tabs and the ends of lines.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def as_csv(heads: Sequence[str], lines: Iterable[Iterable[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a `'` before it."""
    written = []
    for line in (heads, *lines):
        # The writer quotes a cell for a carriage return only if its lines end in one.
        csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(
            _as_text(cell) if isinstance(cell, str) else cell for cell in line
        )
        written.append(text.getvalue().removesuffix("\r\n") + "\n")
    return "".join(written)


def read(path: Path) -> list[dict[Any, str]]:
    import pandas as pd  # it is too slow to import for writing alone

    for name, separator in (("semicolons", ";"), ("tabs", "\t")):
        if separator in pd.read_csv(path, nrows=0).columns[0]:
            raise UsageError(
                f"{path} is separated by {name}, as a spreadsheet may save it; save it with commas and "
                "decimal points, or use the run's summary.json"
            )
    cells = pd.read_csv(path, dtype=str, keep_default_na=False).fillna("")
    return cells.map(_unquoted).to_dict("records")


def _as_text(cell: str) -> str:
    cell = _CONTROL.sub(" ", cell)
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unquoted(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
