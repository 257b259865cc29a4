"""`runner.bench`: the command's checks and timing, for functions and tensors that the caller holds."""

import os
from collections.abc import Mapping
from typing import Any

from runner.api import sweep
from runner.api.result import BenchResult
from runner.core.errors import UsageError


def bench(
    impls: Mapping[str, Any],
    args: Any = None,
    *,
    isolate: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    repeats: int = 1,
    dump_code: bool = False,
    manual_code: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> BenchResult:
    """Checks each of `impls` on `args`, and times those that are right. The first is the baseline.

    An impl is any callable, or a dict of an op file's keys for one. `keys` are the op file's (`kwargs`,
    `reference`, `backward`, `inplace`, `rtol`, ...) and the command line's (`timing`, `threads`, ...).
    With `isolate=True` a worker process measures, so a crash or a hang costs one row. With `out`, the run is
    stored in that folder. docs/python.md has the rest.
    """
    if "budget" in keys:
        raise UsageError("`budget` is for a search; call runner.tune")
    swept = sweep.run(impls, args, keys, isolate, out, repeats, dump_code, manual_code, "runner.bench")
    return BenchResult(swept.rows, swept.cases, swept.session.tracebacks)
