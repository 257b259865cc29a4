"""What launched jobs leave in the run's folder, and what it says of the run.

A task is one job in one repeat. Each attempt at a task has a folder that it alone writes, since appends from
several machines to one file are not safe on NFS. The command alone writes `run.json` and `rows.jsonl`.
"""

import contextlib
import itertools
import shutil
from collections.abc import Iterable
from typing import Any

from runner.config import cases, secrets
from runner.config.catalog import Catalog
from runner.config.schema import Config
from runner.core import rows
from runner.execution.session import StoredRows
from runner.results import store
from runner.results.store import Run

Record = dict[str, Any]


class Attempt(Run):
    record_name = "job.json"

    @property
    def whole(self) -> Run:
        return Run(self.folder.parents[1])

    @classmethod
    def claim(cls, run: Run, task: int) -> "Attempt":
        for number in itertools.count(1):
            folder = run.folder / store.LAUNCHED / f"{task}.{number}"
            with store.writing(folder), contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
        return cls(folder)


def of_run(run: Run, task: int | None = None) -> list[Attempt]:
    return [Attempt(folder) for folder in run.attempts(task)]


def records(attempts: Iterable[Attempt]) -> list[Record]:
    return [one.record() for one in attempts if (one.folder / one.record_name).exists()]


def by_task(run: Run) -> dict[int, list[Record]]:
    found: dict[int, list[Record]] = {}
    for one in records(of_run(run)):
        found.setdefault(one["task"], []).append(one)
    return found


def job_of(record: Record, task: int, earlier: list[Record], cores: int) -> Config:
    """Threads are part of what a row is, so a task keeps those with which it began."""
    repeat, place = divmod(task, len(record["jobs"]))
    job: Config = record["jobs"][place]
    began_with = next((one["threads"] for one in earlier if one["machine"]["devices"]), None)
    return job | {"repeat": repeat, "threads": job["threads"] or began_with or cores}


def unfinished(run: Run, catalog: Catalog) -> list[int]:
    """The tasks that lack rows. A device that was named is left out only if no job has found it."""
    record, attempts = run.record(), by_task(run)
    stored = StoredRows(run.rows())
    anywhere = {device for its in attempts.values() for one in its for device in one["machine"]["devices"]}

    def lacks_rows(task: int) -> bool:
        its = attempts.get(task, [])
        if not anywhere or not any(one["machine"]["devices"] or one["absent"] for one in its):
            return True
        job = job_of(record, task, its, cores=1)
        devices = {device for one in its for device in one["machine"]["devices"]}
        devices |= anywhere & {job["device"]["name"]}
        wanted = (case for case in cases.of_job(secrets.revealed(job), catalog) if case.runs_on(devices))
        return not all(map(stored.has, wanted))

    return list(filter(lacks_rows, range(len(record["jobs"]) * record["repeats"])))


def gather(run: Run) -> None:
    """Moves the rows and logs of attempts that have ended into the run's own files."""
    run.mend_last_line()
    stored = set(map(rows.repeat_key_of, run.own_rows()))
    for attempt in of_run(run):
        fresh = [row for row in attempt.own_rows() if rows.repeat_key_of(row) not in stored]
        run.append(fresh, durable=bool(fresh))
        stored.update(map(rows.repeat_key_of, fresh))
        log = attempt.folder / store.LOG
        with store.writing(run.folder / store.LOG):
            if log.exists():
                with log.open("rb") as source, (run.folder / store.LOG).open("ab") as target:
                    shutil.copyfileobj(source, target)
            for name in (store.ROWS, store.LOG):
                (attempt.folder / name).unlink(missing_ok=True)


def machines(jobs: list[Record]) -> Record:
    """The run's `machine` and `ceilings` over all the machines that measured, and each of them alone."""
    by_name: dict[str, list[Record]] = {}
    for one in jobs:
        if one["machine"]["devices"]:
            by_name.setdefault(one["machine"]["name"], []).append(one)
    each = {name: _together(its) for name, its in sorted(by_name.items())}
    return _together([one for name in each for one in by_name[name]]) | {
        "machines": {name: its["machine"] | {"ceilings": its["ceilings"]} for name, its in each.items()}
    }


def hardware(jobs: list[Record]) -> dict[str, list[str]]:
    """What each device turned out to be."""
    found: dict[str, set[str]] = {}
    for one in jobs:
        for device, name in one["machine"]["devices"].items():
            found.setdefault(device, set()).add(name)
    return {device: sorted(names) for device, names in found.items()}


def _together(jobs: list[Record]) -> Record:
    """Alike devices share their best ceilings. Unlike ones are one apart by their hardware."""
    kinds = hardware(jobs)
    ceilings: dict[str, dict[str, float]] = {}
    for one in jobs:
        for key, figures in one["ceilings"].items():
            device = key.partition(",")[0]
            name = f"{key} ({one['machine']['devices'][device]})" if kinds[device][1:] else key
            best = ceilings.setdefault(name, {})
            for figure, value in figures.items():
                best[figure] = (min if figure.endswith("_us") else max)(value, best.get(figure, value))
    machine: Record = {
        key: ", ".join(dict.fromkeys(one["machine"][key] for one in jobs)) for key in ("name", "system")
    }
    machine["devices"] = {device: " or ".join(names) for device, names in kinds.items()}
    return {"machine": machine, "ceilings": ceilings}
