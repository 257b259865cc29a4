"""The parent's side of `dump_code` and `manual_code`: the files, and whether they were put to use."""

import contextlib
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from runner.errors import UsageError, suggest
from runner.protocol import CodeFiles, TryCode
from runner.results import store
from runner.results.store import Run
from runner.spec import CaseSpec
from runner.supervisor import Supervisor, WorkerLost

SUFFIX = ".ptx"
MOST_NAMED = 3
TRACES = "traces"


def sources(typed: str | None) -> tuple[Path, ...]:
    """The files that `manual_code` names. A run's folder stands for the code that the run dumped."""
    if typed is None:
        return ()
    folder = Path(typed).expanduser()
    try:
        if (folder / store.RECORD).exists() and (folder / store.DUMPED).is_dir():
            folder /= store.DUMPED
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except NotADirectoryError:
        raise UsageError(f"manual_code={typed} is a file; name the folder that holds it") from None
    except FileNotFoundError:
        raise UsageError(f"manual_code={typed}: there is no such folder") from None
    except OSError as error:
        raise UsageError(f"manual_code={typed}: {error.strerror}") from None
    if found := tuple(path for path in paths if path.suffix.lower() == SUFFIX):
        return found
    raise UsageError(f"manual_code={typed} holds no {SUFFIX} file; dump_code=true writes them")


def files_of(run: Run, record: dict[str, Any]) -> CodeFiles:
    """Workers read the run's own copies, so that a later edit changes neither a repeat nor a `resume`."""
    return CodeFiles(
        run.folder / store.DUMPED if record.get("dump_code") else None,
        tuple(run.folder / store.EDITED / name for name in record.get("manual_code", ())),
        run.folder / TRACES,
    )


def keep_copies(files: CodeFiles, originals: Sequence[Path]) -> None:
    for original, copy in zip(originals, files.manual, strict=True):
        with store.writing(copy), contextlib.suppress(shutil.SameFileError):
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(original, copy)


def check(
    files: CodeFiles, originals: tuple[Path, ...], cases: Sequence[CaseSpec], supervisor: Supervisor
) -> None:
    """`cases` are those whose device is present."""
    if not files:
        return
    devices = {case.device.name: case.device for case in cases}
    if not any(device.editor for device in devices.values()):
        raise UsageError(
            f"{files.keys}: only CUDA kernels have code to see or replace, "
            f"and this run measures on {', '.join(devices)} only"
        )
    for device in devices.values():
        try:
            if device.editor and (problem := supervisor.ask(TryCode(device, files, originals))):
                raise UsageError(problem)
        except WorkerLost as lost:
            raise UsageError(f"{files.keys}: {supervisor.last_words() or lost}") from None


def dumped(run: Run) -> str:
    if count := len(list((run.folder / store.DUMPED).glob(f"*{SUFFIX}"))):
        return f"Code of {count} kernel{'s' * (count > 1)}: {Path(run.name) / store.DUMPED}"
    return "warning: dump_code=true wrote nothing: no impl launched a CUDA kernel of opsweep's"


def unused(files: CodeFiles, marks: Iterable[str], loaded: Collection[str]) -> str | None:
    """Names the files that none of the rows' `marks` does. `loaded` has a file's name for each kernel."""
    launched = {name for mark in marks for name in mark.split()}
    if not (idle := [path.name for path in files.manual if path.name not in launched]):
        return None
    more = f" and {len(idle) - MOST_NAMED} more" if idle[MOST_NAMED:] else ""
    told = f"manual_code: no impl of this run launched a kernel that matches {', '.join(idle[:MOST_NAMED])}"
    hint = suggest(idle[0], set(loaded) - {path.name for path in files.manual})
    return told + more + (hint or "; take out what this sweep does not run")
