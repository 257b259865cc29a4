"""A table as Markdown, and its place in the page."""

import re
from collections.abc import Sequence

from runner.core.errors import UsageError
from runner.report.markdown import markdown_table

Line = dict[str, str]  # the cells, by their headings


def markdown(lines: Sequence[Line], origins: Sequence[str]) -> str:
    headings = list(lines[0])
    left = [any(line[name][:1] not in "0123456789" for line in lines) for name in headings]
    table = markdown_table(headings, (list(line.values()) for line in lines), left)
    return "\n".join([table, "", *(f"<sub>{origin}</sub>" for origin in origins)])


def replace(page: str, name: str, table: str) -> str:
    if not (found := re.search(rf"(?s)<!-- table: {name} -->\n(.*?)<!-- end -->", page)):
        raise UsageError(f"the page has no place marked <!-- table: {name} --> and <!-- end -->")
    return f"{page[: found.start(1)]}\n{table}\n\n{page[found.end(1) :]}"


def origin(hardware: str, versions: dict[str, str], repeats: int, clock: str = "wall") -> str:
    libraries = ", ".join(f"{name.replace('_', '-')} {version}" for name, version in versions.items())
    hardware += {"cupti": ", by CUPTI", "events": ", by events"}.get(clock, "")
    return f"{hardware}; {libraries}{f'; the median of {repeats} repeats' * (repeats > 1)}."
