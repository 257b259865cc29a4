"""A bar on standard error, if that is a terminal."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

# Between two lines of a log.
PAUSE_S = 10.0


@contextlib.contextmanager
def bar(is_wanted: bool = True, logs: bool = False) -> Iterator[Callable[[int, int, str], None]]:
    """With `logs`, a line is logged now and then where there is no terminal."""
    from rich import console, progress, table

    screen = console.Console(stderr=True, force_jupyter=False)
    if not (is_wanted and screen.file.isatty()):
        due = time.monotonic() + PAUSE_S

        def log(done: int, total: int, doing: str) -> None:
            nonlocal due
            if logs and time.monotonic() > due:
                due = time.monotonic() + PAUSE_S
                logging.getLogger(__name__).info(f"{done} of {total} done; {doing}")

        yield log
        return
    doing = progress.TextColumn(
        "{task.description}", markup=False, table_column=table.Column(overflow="fold")
    )
    columns = progress.BarColumn(20), progress.MofNCompleteColumn(), progress.TimeElapsedColumn(), doing
    # Drawing takes a core from the worker, so it is done seldom.
    with progress.Progress(*columns, console=screen, transient=True, refresh_per_second=1) as shown:
        task = shown.add_task("", visible=False)
        yield lambda done, total, doing: shown.update(
            task, completed=done, total=total, description=doing, visible=total > 0
        )
