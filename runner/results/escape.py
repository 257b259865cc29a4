"""Keeps names and messages text in Markdown and in spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from runner.results.text import printable

# An underscore inside a word means nothing to Markdown. A bare address would become a link.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+](?=\s)", re.IGNORECASE
)
# The quotes are part of it so that a text that began with one comes back with it.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


def markdown(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", printable(text).strip())
    return re.sub(r"^(\d+)([.)]\s)", r"\1\\\2", escaped)


def markdown_table(heads: Sequence[str], lines: Iterable[Sequence[str]], left: Iterable[bool]) -> str:
    """The cells are Markdown already. `left` says which columns are aligned left."""
    rule = ["---" if is_left else "--:" for is_left in left]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, rule, *lines))


def as_csv(heads: Sequence[str], lines: Iterable[Iterable[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a `'` before it."""
    written = []
    for line in (heads, *lines):
        # The writer quotes a cell for a carriage return only if its lines end in one.
        csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(
            f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in line
        )
        written.append(text.getvalue().removesuffix("\r\n") + "\n")
    return "".join(written)


def from_csv(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
