"""From a recorded step to a config folder, each of whose cases has been called once in a fresh worker."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from runner.config import captured
from runner.config.captured import CapturedFolder
from runner.config.schema import count
from runner.core.case import Case
from runner.core.errors import UsageError
from runner.core.step import Replayed, Step, StepCase, StepOperator
from runner.execution.project import Project
from runner.execution.protocol import CAPTURE, WorkerLost
from runner.execution.supervisor import Supervisor
from runner.results import store

SHARE = 0.95
# A step may download its model first.
RECORDING_S = 24 * 3600.0


@dataclass(frozen=True)
class Request:
    out: Path
    modules: tuple[str, ...]
    top: int | None
    share: float
    with_data: bool

    @classmethod
    def checked(
        cls,
        out: str | os.PathLike[str],
        modules: Iterable[str],
        top: int | None,
        share: float | None,
        data: bool,
    ) -> "Request":
        if top is not None and share is not None:
            raise UsageError("give `top` or `share`, not both")
        if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
            raise UsageError(f"share must be above 0 and at most 1, such as 0.99, not {share!r}")
        path = Path(out).expanduser().resolve()
        if path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise UsageError(f"{out} exists already, and is never overwritten: name another folder")
        names = tuple(filter(None, (name.strip() for name in modules)))
        return cls(path, names, None if top is None else count(top, "top", 1), share or SHARE, bool(data))


def record_in_worker(path: str, request: Request, folder: Path) -> Step:
    project = dataclasses.replace(Project.here(), folder=os.getcwd())
    if "." not in path.strip("."):
        raise UsageError(f"name the step by its dotted path, such as my_model.step, not '{path}'")
    if not project.has_module(path):
        raise UsageError(f"cannot import {path}: there is no module '{path.partition('.')[0]}' here")
    worker = Supervisor(project, start_s=RECORDING_S)
    try:
        step: Step = worker.ask(f"{CAPTURE}.record", path, folder, request.modules, request.with_data)
    except WorkerLost as lost:
        raise UsageError(f"{path} failed: {lost.failure.reason}\n{lost.failure.traceback}".rstrip()) from None
    finally:
        worker.stop()
    return step


def capture(record: Callable[[Path], Step], request: Request, summarize: Callable[[Step], str]) -> Step:
    """The folder appears whole or not at all."""
    with contextlib.ExitStack() as stack:
        with store.writing(request.out):
            request.out.parent.mkdir(parents=True, exist_ok=True)
            # Beside it, so that the paths which its files hold are the same from both.
            draft = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix=".capture-", dir=request.out.parent))
            )
        step = record(draft)
        worker, folder = Supervisor(Project.here([draft])), CapturedFolder(draft, step)
        stack.callback(worker.stop)
        dtypes = {one.callee.dtype for one in step.operators if any(case.flops for case in one.cases)}
        try:
            step.hardware, step.ceilings, step.switches = worker.ask(
                f"{CAPTURE}.survey", folder.device, step.threads, dtypes, step.switches
            )
        except WorkerLost as lost:
            raise UsageError(f"the worker cannot start: {lost}") from None
        with store.writing(request.out):
            for operator in list(step.operators):
                if not operator.callee.reason and (operator.callee.is_module or _wants_more(step, request)):
                    _write(operator, step, folder, worker)
            step.operators.sort(key=lambda one: -one.us)
            folder.finish(summarize(step))
            draft.chmod((draft / "README.md").stat().st_mode | 0o111)
            draft.rename(request.out)
    return step


def _wants_more(step: Step, request: Request) -> bool:
    if request.top:
        return sum(bool(one.op) for one in step.operators if not one.callee.is_module) < request.top
    replayable = sum(one.us for one in step.operators if not one.callee.reason) / step.operator_us
    return request.share == 1 or step.captured_share < request.share * (
        1 if replayable > request.share else replayable
    )


def _write(operator: StepOperator, step: Step, folder: CapturedFolder, worker: Supervisor) -> None:
    """The cases that cannot be replayed move to an operator of their own, which gives the reason."""
    try:
        found = [_replay(case, worker) for case in folder.draft(operator)]
    except UsageError as error:
        found = [Replayed(str(error).replace(f"{folder.path}/", ""))] * len(operator.cases)
    by_reason: dict[str, list[StepCase]] = {}
    for case, one in zip(operator.cases, found, strict=True):
        by_reason.setdefault(one.reason, []).append(case)
    operator.cases = by_reason.pop("", [])
    for reason, cases in by_reason.items():
        step.operators.append(StepOperator(dataclasses.replace(operator.callee, reason=reason), cases))
    if not operator.cases:
        folder.remove(operator)
        step.operators.remove(operator)
        return
    names, offered = captured.argument_names(operator), {name for one in found for name in one.offered}
    operator.written.update(names[place] for one in found for place in one.changed)
    operator.scratch.update(place for one in found for place in one.scratch)
    impls = {name: impl for name, impl in operator.alternatives.get("impls", {}).items() if name in offered}
    operator.alternatives = operator.alternatives | {"impls": impls}
    folder.write(operator)


def _replay(case: Case, worker: Supervisor) -> Replayed:
    try:
        found: Replayed = worker.ask(f"{CAPTURE}.replay", case)
    except WorkerLost as lost:
        return Replayed(f"on drawn inputs, {lost.failure.reason}")
    if found.reason and case.device.kind != "cpu":
        worker.stop()  # a GPU that has failed an assertion takes no more work
    return found
