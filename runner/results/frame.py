"""Rows as a DataFrame, with the columns of results.csv."""

import os
from collections.abc import Iterable, Sequence

import pandas as pd

from runner.core.errors import UsageError
from runner.core.rows import COLUMNS, FIGURES, Row
from runner.results import codec, runs
from runner.results.store import Run

_RAW = ("raw_us", "raw_call_us")


def of_rows(rows: Iterable[Row], columns: Sequence[str] = runs.MERGED_COLUMNS) -> pd.DataFrame:
    numbers = dict.fromkeys(FIGURES, "float64") | dict.fromkeys(codec.WHOLE, "Int64")
    frame = pd.DataFrame(map(codec.encode, rows), columns=list(columns))
    return frame.astype({name: numbers.get(name, str) for name in columns if name not in _RAW})


def load(sources: Sequence[str | os.PathLike[str]], repeats: bool) -> pd.DataFrame:
    if not sources:
        raise UsageError("name at least one run")

    def read(source: str | os.PathLike[str]) -> pd.DataFrame:
        if repeats:
            return of_rows(Run.open(source).rows(), (*COLUMNS, "repeat", *_RAW))
        return of_rows(runs.read(source).rows)

    return pd.concat([read(source).assign(run=str(source)) for source in sources], ignore_index=True)
