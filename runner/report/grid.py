"""A table of finished text, which the terminal, Markdown and the page each draw in their own way."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cell:
    text: str = ""
    kind: str = ""  # `winner`, `tie`, `failed`, `quiet` or `code`
    aside: str = ""  # a ratio that follows the text
    below: "Cell | None" = None  # the same for a call from Python
    tip: str = ""  # details, where a pointer can ask for them

    @property
    def line(self) -> str:
        return f"{self.text} {self.aside:>5}" if self.aside else self.text


@dataclass(frozen=True)
class Grid:
    title: str
    heads: list[str]
    lines: list[list[Cell]]
    naming: int = 1  # how many columns name the line; the others hold figures
    worded: tuple[int, ...] = ()  # but for these

    @property
    def aligned_left(self) -> list[bool]:
        return [place < self.naming or place in self.worded for place in range(len(self.heads))]
