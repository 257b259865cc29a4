"""What every chart has: its words, and the colours of its impls."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from runner.core.rows import Row

PALETTE = (
    "#2f6fed", "#f08c1a", "#12a184", "#c64fb0", "#7a5af0",
    "#d6453d", "#48b4e0", "#8a6d3b", "#8aa61c", "#5c677d",
)  # fmt: skip


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: str
    key: dict[str, str] = field(default_factory=dict)  # a colour for each name
    symbols: dict[str, str] = field(default_factory=dict)  # a character for each name

    @property
    def height(self) -> float:
        found = re.search(r'height="([\d.]+)', self.svg)
        return float(found[1] if found else 0)


@dataclass(frozen=True)
class Colours:
    column: str  # `label`, or `impl` where parameters make too many labels
    of_name: dict[str, str]

    def of(self, row: Row) -> str:
        return self.of_name[row[self.column]]

    def key(self, rows: Iterable[Row]) -> dict[str, str]:
        return {row[self.column]: self.of(row) for row in rows}


def colours(sections: Iterable[list[Row]]) -> list[Colours]:
    """An impl keeps its colour from section to section, unless one of its rivals has taken it."""
    usual: dict[str, str] = {}
    found = []
    for section in sections:
        rows = [row for row in section if row["status"] == "ok"]
        column = "label" if len({row["label"] for row in rows}) <= len(PALETTE) else "impl"
        names = dict.fromkeys(row[column] for row in rows)
        for name in names:
            usual.setdefault(name, PALETTE[len(usual) % len(PALETTE)])
        chosen: dict[str, str] = {}
        for name in names:
            free = (colour for colour in (usual[name], *PALETTE) if colour not in chosen.values())
            chosen[name] = next(free, usual[name])
        found.append(Colours(column, chosen))
    return found
