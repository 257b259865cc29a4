"""What the user must be told once a launched run's jobs have ended."""

from pathlib import Path

from runner.cluster import attempts
from runner.cluster.attempts import Record
from runner.cluster.dispatch import Dispatch
from runner.errors import UsageError
from runner.results import store

MOST_NAMED = 5
_BY_STATE = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "ran out of time (hydra.launcher.timeout_min)",
    "OUT_OF_MEMORY": "ran out of memory (hydra.launcher.mem_gb)",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost its node",
}


def warnings(told: list[Record]) -> list[str]:
    found = [
        f"warning: {device} differs between the machines ({'; '.join(names)}); each row names its own"
        for device, names in attempts.hardware(told).items()
        if names[1:]
    ]
    found += [
        f"warning: a job ran {one['threads']} threads on {one['cores']} core{'s' * (one['cores'] > 1)}; "
        "hydra.launcher.cpus_per_task asks for more"
        for one in told
        if one["threads"] > one["cores"] and one["machine"]["devices"]
    ]
    if attempts.hardware(told):
        found += [f"{message}; it was left out there" for message in _absences(told)]
    return list(dict.fromkeys(found))


def unfinished(dispatch: Dispatch, tasks: list[int]) -> str | None:
    """Why `tasks` lack rows. Raises if the cause is a mistake."""
    if not tasks:
        return None
    attempted = attempts.by_task(dispatch.run)
    last = {
        task: next((one for one in reversed(attempted.get(task, [])) if one["launch"] == dispatch.name), None)
        for task in tasks
    }
    told = [one for one in last.values() if one]
    for one in told:
        if "mistake" in one:
            raise UsageError(f"{one['mistake']} (on {one['machine']['name']})")
    if not dispatch.run.record()["machine"]["devices"] and (absences := _absences(told)):
        raise UsageError(
            f"{'; '.join(absences[:MOST_NAMED])}; a job gets GPUs by hydra.launcher.gpus_per_node"
        )

    causes = [f"{_name(dispatch, task)} {_cause(dispatch, task, last[task])}" for task in tasks[:MOST_NAMED]]
    logs = Path(dispatch.run.name) / store.LAUNCHED
    head = f"{len(tasks)} job{'s' * (len(tasks) > 1)} did not finish; the launcher's logs are under {logs}"
    return "\n  ".join([head, *causes, *["and more"] * bool(tasks[MOST_NAMED:])])


def _absences(told: list[Record]) -> list[str]:
    where: dict[str, set[str]] = {}
    for one in told:
        for message in one["absent"].values():
            where.setdefault(message, set()).add(one["machine"]["name"])
    return [f"{message} on {', '.join(sorted(names))}" for message, names in where.items()]


def _name(dispatch: Dispatch, task: int) -> str:
    return f"Slurm job {dispatch.slurm_ids[task]}" if task in dispatch.slurm_ids else f"job {task}"


def _cause(dispatch: Dispatch, task: int, told: Record | None) -> str:
    state = dispatch.states.get(dispatch.slurm_ids.get(task, ""))
    if state and state.name in _BY_STATE:
        return _BY_STATE[state.name]
    if told is None:
        if task not in dispatch.slurm_ids:
            return f"never began{dispatch.failure and ': '}{dispatch.failure}"
        if state is None:
            return "left the queue before it began"
        return f"never began: its setup failed, or its node cannot reach {dispatch.run.folder} or this Python"
    if "stopped" in told:
        # submitit ends a job some time before Slurm would.
        return _BY_STATE["TIMEOUT"] if "timed-out" in told["stopped"] else str(told["stopped"])
    if "kernels" in told and told["absent"]:
        return f"lacked a device that other jobs found: {'; '.join(_absences([told]))}"
    return f"was killed on {told['machine']['name']}"
