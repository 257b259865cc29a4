"""The parent's side of `dump_code` and `manual_code`: the files, and whether they were put to use."""

import contextlib
import logging
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from runner.core.case import OF_A_SOURCE, Case
from runner.core.errors import UsageError, suggest
from runner.core.rows import Row
from runner.execution.protocol import OBSERVERS, Executor, WorkerLost
from runner.results import store
from runner.results.store import Run

SUFFIX = ".ptx"
MOST_NAMED = 3
DUMPED, EDITED = "code", "manual_code"  # folders of a run


def sources(typed: str | None) -> tuple[Path, ...]:
    """The files that `manual_code` names. A run's folder stands for the code that the run dumped."""
    if typed is None:
        return ()
    folder = Path(typed).expanduser()
    try:
        if (folder / store.RECORD).exists() and (folder / DUMPED).is_dir():
            folder /= DUMPED
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except NotADirectoryError:
        raise UsageError(f"manual_code={typed} is a file; name the folder that holds it") from None
    except FileNotFoundError:
        raise UsageError(f"manual_code={typed}: there is no such folder") from None
    except OSError as error:
        raise UsageError(f"manual_code={typed}: {error.strerror}") from None
    if of_sources := [path for path in paths if path.name.endswith(OF_A_SOURCE)]:
        logging.getLogger(__name__).warning(f"manual_code leaves out *{OF_A_SOURCE}: edit the source itself")
    if found := tuple(path for path in paths if path.suffix.lower() == SUFFIX and path not in of_sources):
        return found
    raise UsageError(f"manual_code={typed} holds no {SUFFIX} file; dump_code=true writes them")


def entries(dump: bool, edited: Sequence[Path]) -> dict[str, Any]:
    """For the run's record."""
    return {"dump_code": dump, "manual_code": [path.name for path in edited]}


class KernelCode:
    """Workers read the run's own copies, so that a later edit changes neither a repeat nor a `resume`."""

    def __init__(self, run: Run | None, record: dict[str, Any]) -> None:
        self._keys = " and ".join(key for key in entries(False, ()) if record.get(key))
        if self._keys and not run:
            raise UsageError(f"{self._keys}: the code is kept in the run's folder, so give `out` too")
        self.dump = run.folder / DUMPED if run and record.get("dump_code") else None
        self.manual = tuple(run.folder / EDITED / name for name in record.get("manual_code", ()) if run)

    def observers(self) -> list[tuple[Any, ...]]:
        return [(f"{OBSERVERS}.edited_code.EditedCode", self.dump, self.manual)] if self._keys else []

    def keep_copies(self, originals: Sequence[Path]) -> None:
        for original, copy in zip(originals, self.manual, strict=True):
            with store.writing(copy), contextlib.suppress(shutil.SameFileError):
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(original, copy)

    def require_an_editor(self, cases: Sequence[Case]) -> None:
        if self._keys and not any(case.device.editor for case in cases):
            devices = ", ".join(dict.fromkeys(case.device.name for case in cases))
            raise UsageError(
                f"{self._keys}: only CUDA kernels have code to see or replace, "
                f"and this run measures on {devices} only"
            )

    def check(self, originals: Sequence[Path], cases: Sequence[Case], executor: Executor) -> None:
        """`cases` are those whose device is present."""
        devices = {case.device.name: case.device for case in cases if self._keys and case.device.editor}
        files, paths = (self.dump, self.manual), [path.absolute() for path in originals]
        for device in devices.values():
            try:
                executor.ask(f"{OBSERVERS}.edited_code.check", device, files, paths)
            except WorkerLost as lost:
                raise UsageError(f"{self._keys}: {lost}") from None

    def dumped(self) -> int:
        return len(list(self.dump.glob(f"*{SUFFIX}"))) if self.dump else 0

    def unused(self, rows: Iterable[Row], loaded: Collection[str]) -> str | None:
        """Names the files that no row launched. `loaded` has a file's name for each kernel."""
        launched = {name for row in rows for name in row["manual_code"]}
        if not (idle := [path.name for path in self.manual if path.name not in launched]):
            return None
        named = ", ".join(idle[:MOST_NAMED]) + f" and {len(idle) - MOST_NAMED} more" * bool(idle[MOST_NAMED:])
        hint = suggest(idle[0], set(loaded) - {path.name for path in self.manual})
        hint = hint or "; take out what this sweep does not run"
        return f"manual_code: no impl of this run launched a kernel that matches {named}{hint}"
