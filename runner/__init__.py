"""Checks and times kernels. `bench` does it from Python, and `python -m runner --help` shows the command."""

import importlib
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from runner.core.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

    from runner.api.bench import bench
    from runner.api.capture import CaptureResult
    from runner.api.result import BenchResult, TuneResult
    from runner.api.search import search
    from runner.api.tune import tune

__all__ = [
    "BenchResult",
    "CaptureResult",
    "TuneResult",
    "UsageError",
    "bench",
    "capture",
    "load",
    "search",
    "tune",
]

# Most of these import torch, which the command's own process never does.
_LAZY = {name: f"runner.api.{name}" for name in ("bench", "search", "tune")}
_LAZY |= dict.fromkeys(("BenchResult", "TuneResult"), "runner.api.result")
_LAZY["CaptureResult"] = "runner.api.capture"


def capture(
    step: Callable[[], Any],
    out: str | os.PathLike[str],
    *,
    modules: str | type | Iterable[str | type] = (),
    top: int | None = None,
    share: float | None = None,
    data: bool = False,
    quiet: bool = False,
) -> "CaptureResult":
    """Prints the operators of `step` by their share of its time, and writes a config folder for them.

    `step` takes no arguments, and is called several times. The folder has the `top` operators, or else
    those in a `share` of the time, 0.95 by default. The classes in `modules` are captured whole. Weights and
    data are written only with `data`. docs/capture.md has the rest.
    """
    from runner.api.capture import run
    from runner.cli.capture import show

    result = run(step, out, modules, top, share, data)
    if not quiet:
        show(result.step, os.fspath(out))
    return result


def load(*runs: str | os.PathLike[str], repeats: bool = False) -> "pd.DataFrame":
    """The rows of stored runs, one for each impl on each case. The column `run` says which run.

    With `repeats=True`, each worker of `repeats=N` keeps its own row, with its raw samples.
    """
    from runner.results import frame  # pandas is too slow to import at every start

    return frame.load(runs, repeats)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'runner' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
