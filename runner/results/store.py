"""A run's folder: `run.json`, and rows that are appended as each case ends."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.core.errors import UsageError
from runner.core.rows import Row, repeat_key_of
from runner.results import codec, migrate
from runner.results.migrate import FORMAT_VERSION

OUTPUTS = Path("outputs")
RECORD, ROWS, LOG, SUMMARY, CSV = "run.json", "rows.jsonl", "worker.log", "summary.json", "results.csv"
REPORT, HISTORY = "report.html", "history.html"
TRIES, WINNERS, TUNED = "tries.jsonl", "winners.jsonl", "tuned.json"
# A file of its own: on an SMB mount, a lock on the rows would keep any other descriptor from writing them.
LOCK = ".lock"
TRACES, LAUNCHED = "traces", "launched"  # folders
_RAW = re.compile(rb', "raw_(?:call_)?us": \[[^\]]*\]')


class Locked(UsageError):
    """Another command is measuring the run."""


class Run:
    record_name = RECORD

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.name = str(folder)
        self._lock = contextlib.ExitStack()

    @property
    def whole(self) -> "Run":
        """The run of which this folder is a part."""
        return self

    @classmethod
    def create(cls, out: str | None) -> "Run":
        """Claims and locks `out`, or else a new folder in outputs/."""
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
        for attempt in itertools.count(1):
            folder = (
                Path(out).expanduser() if out else OUTPUTS / (stamp if attempt == 1 else f"{stamp}_{attempt}")
            )
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                if out and cls(folder).never_began():
                    cls(folder).discard()
                    folder.mkdir(exist_ok=True)
                if not (names := set(os.listdir(folder))) & {RECORD, ROWS}:
                    for name in names & {CSV, SUMMARY, REPORT, LOG, TRIES, WINNERS, TUNED}:
                        raise UsageError(f"a run would overwrite {folder / name}; choose another `out`")
                    with contextlib.suppress(FileExistsError, Locked):
                        (run := cls(folder)).lock()
                        (folder / ROWS).touch(exist_ok=False)
                        break
            if out:
                raise UsageError(f"{out} already holds a run; choose another `out`, or `resume` a sweep")
        return run

    @classmethod
    @contextlib.contextmanager
    def beginning(cls, out: str | None) -> Iterator["Run"]:
        """A new run, locked. It is removed again if what follows raises."""
        run = cls.create(out)
        try:
            yield run
        except BaseException:
            run.discard()
            raise

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Run":
        if not (Path(folder) / RECORD).is_file():
            if cls(Path(folder)).never_began():
                raise UsageError(f"{folder} was stopped before it measured anything; run its command again")
            raise UsageError(f"{folder} is not a run: it has no {RECORD}")
        run = cls(Path(folder))
        run.folder = run.folder.resolve()  # `latest` may move on
        return run

    def lock(self, wait: bool = False) -> None:
        """Keeps any other command from adding to this run until this process ends."""
        with writing(self.folder):
            file = self._lock.enter_context((self.folder / LOCK).open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise Locked(f"{self.name} is still being measured") from None
        except OSError:
            pass  # some network file systems have no locks

    def unlock(self) -> None:
        self._lock.close()

    def is_locked(self) -> bool:
        try:
            with (self.folder / LOCK).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def never_began(self) -> bool:
        """Whether a command was killed here while it was starting."""
        rows = self.folder / ROWS
        is_empty = rows.is_file() and not rows.stat().st_size and not (self.folder / RECORD).exists()
        return is_empty and not self.is_locked()

    def discard(self, launched: bool = False) -> None:
        """Removes a run that never began."""
        self.unlock()  # NFS keeps a file that is open
        for name in (ROWS, LOG, RECORD, LOCK):
            (self.folder / name).unlink(missing_ok=True)
        if launched:
            shutil.rmtree(self.folder / LAUNCHED, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def mark_latest(self) -> None:
        """Where there is an outputs/ folder that takes links."""
        draft = OUTPUTS / f".latest{os.getpid()}"
        with contextlib.suppress(OSError):
            inside = self.folder.resolve().parent == OUTPUTS.resolve()
            draft.symlink_to(self.folder.name if inside else self.folder)
            draft.replace(OUTPUTS / "latest")
        with contextlib.suppress(OSError):
            draft.unlink()

    def record(self) -> dict[str, Any]:
        return read_json(self.folder / self.record_name)

    def save_record(self, record: dict[str, Any]) -> None:
        self.write(self.record_name, json.dumps({"format_version": FORMAT_VERSION} | record, indent=1))

    def amend(self, **entries: Any) -> None:
        self.save_record(self.record() | entries)

    def write(self, name: str, text: str) -> None:
        """Replaces a file whole or not at all."""
        draft = self.folder / f".{name}.{os.getpid()}"
        try:
            with writing(self.folder / name):
                draft.write_text(text, encoding="utf-8", errors="backslashreplace")
                draft.replace(self.folder / name)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def append(self, rows: Iterable[Row], durable: bool = False) -> None:
        lines = "".join(json.dumps(codec.encode(row)) + "\n" for row in rows).encode()
        with writing(self.folder / ROWS), (self.folder / ROWS).open("ab") as file:
            file.write(lines)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def attempts(self, task: int | None = None) -> list[Path]:
        """The folders of launched jobs, by task and then by age. See `execution.cluster.attempts`."""
        try:
            names = os.listdir(self.folder / LAUNCHED)
        except OSError:
            return []
        matches = (re.fullmatch(r"(\d+)\.(\d+)", name) for name in names)
        found = sorted((int(match[1]), int(match[2]), match[0]) for match in matches if match)
        return [self.folder / LAUNCHED / name for its, _, name in found if task in (None, its)]

    def rows(self, raw: bool = True) -> Iterator[Row]:
        """With those that launched jobs have stored and the command has not yet gathered."""
        # Rows are copied before they are deleted, so reading in this order misses none.
        waiting = [row for folder in self.attempts() for row in Run(folder).own_rows()]
        first = {repeat_key_of(row): row for row in reversed(waiting)}
        for row in self.own_rows(raw):
            if first:
                first.pop(repeat_key_of(row), None)
            yield row
        yield from (row for row in waiting if first.get(repeat_key_of(row)) is row)

    def own_rows(self, raw: bool = True) -> Iterator[Row]:
        """Leaves out a last line that was cut short. The `raw` samples are most of the time of reading."""
        path = self.folder / ROWS
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if (row := _parse(line if raw else _RAW.sub(b"", line))) is not None:
                    yield row
                elif not line.endswith(b"\n"):
                    return  # its writer may be about to add the rest
                elif line.strip() and file.read().strip():
                    raise UsageError(f"{path}:{number} is damaged; delete that line, and `resume` the run")

    def mend_last_line(self) -> None:
        """Makes the rows end with a whole line, so that more can follow."""
        with writing(self.folder / ROWS), (self.folder / ROWS).open("r+b") as file:
            start = end = 0
            last = b""
            for line in file:
                if line.strip():
                    start, last = end, line
                end += len(line)
            if _parse(last) is None:
                file.truncate(start)
            elif not last.endswith(b"\n"):
                file.write(b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Reads `run.json` or a summary."""
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is damaged, or was not written by opsweep") from None
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {version}, and this opsweep reads up to {FORMAT_VERSION}; upgrade it"
        )
    return migrate.to_current(record, version)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "it is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot write {path}: {cause}") from None


def _parse(line: bytes) -> Row | None:
    try:
        stored = json.loads(line)
        return codec.decode(stored) if isinstance(stored, dict) and "status" in stored else None
    except ValueError:
        return None
