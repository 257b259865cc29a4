"""A bar on standard error, if that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def bar(total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives a function of how many are done, and of what is going on."""
    if not total or not sys.stderr.isatty():
        yield lambda done, doing: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        BarColumn(30),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Drawing takes a core from the worker, so it is done seldom.
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=1) as shown:
        task = shown.add_task("", total=total)
        yield lambda done, doing: shown.update(task, completed=done, description=doing)
