"""Expands a shape file into the fields of each case."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from runner.config.catalog import FILE
from runner.config.schema import as_list, whole_number
from runner.core.errors import UsageError

MOST_CASES = 100_000

Shape = dict[str, Any]


def expand(config: Shape, overrides: Shape) -> list[tuple[Shape, str]]:
    """Each case's fields, with the file that it came from. An override's values replace the file's."""
    grids = [(grid | overrides, file) for grid, file in _grids(config, {}, "")]
    total = sum(math.prod(map(len, grid.values())) for grid, _ in grids)
    if total > MOST_CASES:
        where = grids[0][1] or "shape"
        raise UsageError(f"{where}: the grid has {total:,} cases, and the limit is {MOST_CASES:,}")
    return [
        (dict(zip(grid, map(_tidy, values), strict=True)), file)
        for grid, file in grids
        for values in itertools.product(*grid.values())
    ]


def written_fields(config: Shape) -> list[str]:
    return list(dict.fromkeys(name for grid, _ in _grids(config, {}, "") for name in grid))


def _grids(block: Any, outer: Shape, file: str) -> Iterator[tuple[Shape, str]]:
    """A block has plain fields, a `grid`, and `cases`, each of which is a block that inherits the rest."""
    if not isinstance(block, dict):
        raise UsageError(f"{file}: each of `cases` must give fields by name, like {{rows: 8}}, not {block!r}")
    file, grid = block.get(FILE, file), block.get("grid", {})
    if not isinstance(grid, dict) or ("grid" in block and not grid):
        raise UsageError(f"{file}: `grid` must give a list of values for each field, like {{rows: [8, 16]}}")
    plain = {name: [value] for name, value in block.items() if name not in (FILE, "grid", "cases")}
    for name, values in grid.items():
        if values == [] or values is None:
            raise UsageError(f"{file}: grid.{name} has no values")
        if name in plain:
            raise UsageError(f"{file}: '{name}' is both a plain field and under `grid`")
    fields = outer | plain | {name: as_list(values) for name, values in grid.items()}

    if "cases" not in block:
        yield fields, file
    elif not isinstance(block["cases"], list) or not block["cases"]:
        raise UsageError(f"{file}: `cases` must be a list with at least one entry")
    else:
        for case in block["cases"]:
            yield from _grids(case, fields, file)


def _tidy(value: Any) -> Any:
    """`1e6` is a count. A small number such as `1.0` is left a float, since it may be a factor."""
    if isinstance(value, list):
        return [_tidy(inner) for inner in value]
    return whole_number(value) if isinstance(value, float) and 1000 <= value < 2**63 else value
