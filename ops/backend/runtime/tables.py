"""The table of a model's summary."""

from collections.abc import Sequence


def table(lines: Sequence[Sequence[str]], alignments: str) -> str:
    """`alignments` has a "<" or a ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = list(map("{}{}".format, alignments, widths))
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)
