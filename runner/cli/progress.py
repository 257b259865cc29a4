"""A bar on standard error, if that is a terminal."""

import contextlib
import sys
from collections.abc import Iterator

from runner.execution.sweep import Progress


@contextlib.contextmanager
def bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda done, total, doing: None
        return
    from rich import console, progress

    doing = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(30), progress.MofNCompleteColumn(), progress.TimeElapsedColumn(), doing
    # Drawing takes a core from the worker, so it is done seldom.
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, refresh_per_second=1
    ) as shown:
        task = shown.add_task("", visible=False)
        yield lambda done, total, doing: shown.update(
            task, completed=done, total=total, description=doing, visible=total > 0
        )
