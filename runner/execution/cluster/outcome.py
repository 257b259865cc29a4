"""What the user must be told once a launched run's jobs have ended."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from runner.core.errors import UsageError
from runner.execution.cluster import attempts
from runner.execution.cluster.attempts import Record
from runner.execution.cluster.slurm import State
from runner.results import store
from runner.results.store import Run

MOST_NAMED = 5
_BY_STATE = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "ran out of time (hydra.launcher.timeout_min)",
    "OUT_OF_MEMORY": "ran out of memory (hydra.launcher.mem_gb)",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost its node",
}


@dataclass
class Launch:
    """What one command has learnt of the jobs that it launched."""

    run: Run
    name: str
    slurm_ids: dict[int, str] = field(default_factory=dict)  # by task
    states: dict[str, State] = field(default_factory=dict)  # the last that Slurm gave
    failure: str = ""  # what a launcher raised


def warn(jobs: list[Record]) -> None:
    found = [
        f"{device} differs between the machines ({'; '.join(names)}); each row names its own"
        for device, names in attempts.hardware(jobs).items()
        if names[1:]
    ]
    found += [
        f"a job ran {one['threads']} threads on {one['cores']} core{'s' * (one['cores'] > 1)}; "
        "hydra.launcher.cpus_per_task asks for more"
        for one in jobs
        if one["threads"] > one["cores"] and one["machine"]["devices"]
    ]
    for message in dict.fromkeys(found):
        logging.getLogger(__name__).warning(message)
    for message in _absences(jobs) if attempts.hardware(jobs) else ():
        logging.getLogger(__name__).info(f"{message}; it was left out there")


def unfinished(launch: Launch, tasks: list[int]) -> str | None:
    """Why `tasks` lack rows. Raises if the cause is a mistake."""
    if not tasks:
        return None
    attempted = attempts.by_task(launch.run)
    last = {
        task: next((one for one in reversed(attempted.get(task, [])) if one["launch"] == launch.name), None)
        for task in tasks
    }
    jobs = [one for one in last.values() if one]
    for one in jobs:
        if "mistake" in one:
            raise UsageError(f"{one['mistake']} (on {one['machine']['name']})")
    if not launch.run.record()["machine"]["devices"] and (absences := _absences(jobs)):
        raise UsageError(
            f"{'; '.join(absences[:MOST_NAMED])}; a job gets GPUs by hydra.launcher.gpus_per_node"
        )

    causes = [f"{_name(launch, task)} {_cause(launch, task, last[task])}" for task in tasks[:MOST_NAMED]]
    logs = Path(launch.run.name) / store.LAUNCHED
    head = f"{len(tasks)} job{'s' * (len(tasks) > 1)} did not finish; the launcher's logs are under {logs}"
    return "\n  ".join([head, *causes, *["and more"] * bool(tasks[MOST_NAMED:])])


def _absences(jobs: list[Record]) -> list[str]:
    where: dict[str, set[str]] = {}
    for one in jobs:
        for message in one["absent"].values():
            where.setdefault(message, set()).add(one["machine"]["name"])
    return [f"{message} on {', '.join(sorted(names))}" for message, names in where.items()]


def _name(launch: Launch, task: int) -> str:
    return f"Slurm job {launch.slurm_ids[task]}" if task in launch.slurm_ids else f"job {task}"


def _cause(launch: Launch, task: int, job: Record | None) -> str:
    state = launch.states.get(launch.slurm_ids.get(task, ""))
    if state and state.name in _BY_STATE:
        return _BY_STATE[state.name]
    if job is None:
        if task not in launch.slurm_ids:
            return f"never began{launch.failure and ': '}{launch.failure}"
        if state is None:
            return "left the queue before it began"
        return f"never began: its setup failed, or its node cannot reach {launch.run.folder} or this Python"
    if "stopped" in job:
        # submitit ends a job some time before Slurm would.
        return _BY_STATE["TIMEOUT"] if "timed-out" in job["stopped"] else str(job["stopped"])
    if "kernels" in job and job["absent"]:
        return f"lacked a device that other jobs found: {'; '.join(_absences([job]))}"
    return f"was killed on {job['machine']['name']}"
