"""Checks and times the kernels that YAML describes. `python -m runner --help` shows how."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def load(*runs: str | os.PathLike[str], repeats: bool = False) -> "pd.DataFrame":
    """The rows of stored runs, one for each impl on each case. The column `run` says which run.

    With `repeats=True`, each worker of `repeats=N` keeps its own row, with its raw samples.
    """
    from runner.results import frame  # pandas is too slow to import at every start

    return frame.load(runs, repeats)
