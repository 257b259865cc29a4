"""Calls a step a few times: to warm it up, to time it, and to profile its operators."""

import bisect
import contextlib
import dataclasses
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd.profiler import profile

from runner.core.errors import UsageError, suggest
from runner.core.step import Callee, Step, StepCase, StepOperator
from runner.worker import switches, torch_private
from runner.worker.capture.calls import CALL, DESCRIBING, Described, ModuleCall, OperatorCall, Watcher

# The step is timed, and then profiled, at least twice and at most so often or so long.
MOST_TIMED, TIMED_S = 5, 1.0
MOST_PROFILED, PROFILED_S = 7, 5.0
MOST_CALLS = 1 + MOST_TIMED + 2 * MOST_PROFILED
OUTSIDE = "it was launched outside any operator"


class Profile(NamedTuple):
    calls: list[OperatorCall]
    us: list[float]  # of each call: on a GPU, that of its kernels
    outside: dict[str, list[float]]  # the times of the GPU's other kernels, by name


def record(step: Callable[[], Any], folder: Path, modules: Collection[str], with_data: bool) -> Step:
    """`folder` gets the files that the operators' descriptions name."""
    watcher, notes = Watcher(folder, modules, with_data), []
    if torch_private.is_profiling():
        raise UsageError("capturing uses torch's profiler, and another one is running")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints each start and stop
    with torch_private.without_compiling():
        step()
    with torch_private.without_compiling(), _saying_why_again():  # the step may have imported the compiler
        times, profiles = [_seconds(step) for _ in _turns(MOST_TIMED, TIMED_S)], []
        for _ in _turns(MOST_PROFILED, PROFILED_S):
            profiles.append(_profile(step, watcher))
            if not torch.cuda.is_initialized():  # a CPU drifts, and a GPU stays slowed by its profiler
                times.append(_seconds(step))
    for name in modules:
        if not any(one.endswith(name) for one in watcher.classes):
            raise UsageError(f"the step calls no module '{name}'{suggest(name, sorted(watcher.classes))}")

    last = profiles[-1]
    names = [call.name for call in last.calls]
    alike = [one.us for one in profiles[1:] if [call.name for call in one.calls] == names]
    if len(alike) < len(profiles) - 1:
        notes.append("The step's operators differ from call to call. These are those of the last.")
    us = list(map(statistics.median, zip(*alike, strict=True)))
    device = _main_device(last.calls, us)
    operators = _operators(last.calls, us, device, notes)
    operators += [
        StepOperator(Callee(name, reason=OUTSIDE), [StepCase({}, len(each), sum(each))])
        for name, each in last.outside.items()
    ]
    if not (operators := [one for one in operators if one.us > 0]):
        raise UsageError("the step ran no operator of torch's; those on threads that it starts are not seen")
    views_us = sum(
        one for call, one in zip(last.calls, us, strict=True) if not (call.described or _module_of(call))
    )
    name = str(device).removesuffix(":0").replace("cuda", "rocm" if torch.version.hip else "cuda")
    calls, threads = 1 + len(times) + len(profiles), torch.get_num_threads()
    operators.sort(key=lambda one: -one.us)
    return Step(
        operators,
        statistics.median(times) * 1e6,
        views_us,
        calls,
        name,
        threads,
        switches.of_kernels(),
        notes,
        watcher.saw_compiled,
    )


def attributed(events: Sequence[Any], count: int) -> tuple[list[float], dict[str, list[float]]]:
    """From Kineto's events, the time of each call, and the kernels that belong to none.

    torch's own tree of these events takes several times as long to build as a step does to run.
    """
    on_host = [one for one in events if one.device_type().name == "CPU" and not one.linked_correlation_id()]
    kernels = [one for one in events if one.device_type().name == "CUDA" and not one.is_user_annotation()]
    ours = sorted(
        (one.start_ns(), one.end_ns(), one.start_thread_id(), one.name())
        for one in on_host
        if one.name().startswith((CALL, DESCRIBING))
    )

    def range_of(event: Any) -> str:
        if not (place := bisect.bisect(ours, event.start_ns(), key=lambda one: one[0])):
            return ""
        _, end, thread, name = ours[place - 1]
        return str(name) if event.end_ns() <= end and event.start_thread_id() == thread else ""

    us, outside = defaultdict[str, float](float), defaultdict(list)
    launchers = {one.correlation_id(): one for one in on_host}
    for kernel in kernels:
        launcher = launchers.get(kernel.linked_correlation_id() or None)
        if name := launcher and range_of(launcher):
            us[name] += kernel.duration_ns() / 1e3
        else:
            outside[kernel.name()].append(kernel.duration_ns() / 1e3)
    for event in () if kernels else on_host:
        if not event.is_user_annotation():  # the longest in a range is the operator, and holds the others
            name = range_of(event)
            us[name] = max(us[name], event.duration_ns() / 1e3)
    return [us[f"{CALL}{place}"] for place in range(count)], dict(outside)


@contextlib.contextmanager
def _saying_why_again() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"The step's first call worked. Capturing calls it up to {MOST_CALLS} times.")
        raise


def _turns(most: int, seconds: float) -> Iterator[int]:
    deadline = time.perf_counter() + seconds
    for done in range(most):
        if done >= 2 and time.perf_counter() > deadline:
            return
        yield done


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _seconds(step: Callable[[], Any]) -> float:
    _synchronize()
    start = time.perf_counter()
    step()
    _synchronize()
    return time.perf_counter() - start


def _profile(step: Callable[[], Any], watcher: Watcher) -> Profile:
    with profile(use_device="cuda" if torch.cuda.is_initialized() else None, use_kineto=True) as profiler:
        with watcher.watching() as calls:
            step()
        _synchronize()
    return Profile(calls, *attributed(profiler.kineto_results.events(), len(calls)))


def _main_device(calls: Sequence[OperatorCall], us: Sequence[float]) -> torch.device:
    spent = defaultdict[torch.device, float](float)
    for call, one in zip(calls, us, strict=True):
        if call.described:
            spent[call.described.device] += one
    device = max(spent, key=spent.__getitem__, default=torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"the step runs on {device}, and only a CPU or a CUDA step can be captured")
    return device


def _module_of(call: OperatorCall) -> ModuleCall | None:
    """A module that cannot be replayed leaves its operators to be captured."""
    within = call.within
    return within if within and within.described and not within.described.callee.reason else None


def _operators(
    calls: Sequence[OperatorCall], us: Sequence[float], device: torch.device, notes: list[str]
) -> list[StepOperator]:
    found: dict[Callee, StepOperator] = {}
    cases: dict[tuple[Described, bool], StepCase] = {}
    modules: dict[ModuleCall, list[tuple[OperatorCall, float]]] = {}

    def add(described: Described, spent: float, flops: float, backward: bool = False) -> None:
        callee = dataclasses.replace(described.callee, backward=backward)
        if described.device != device:
            callee = dataclasses.replace(
                callee, reason=f"it ran on {described.device}, and most of the step on {device}"
            )
        operator = found.setdefault(callee, StepOperator(callee, []))
        operator.given.update(described.given)
        operator.written.update(described.written)
        if (described, backward) not in cases:
            moved = described.cost.bytes * (2 if backward else 1)  # each tensor has a gradient
            cases[described, backward] = StepCase(described.fields, bytes=moved, flops=flops)
            operator.cases.append(cases[described, backward])
        cases[described, backward].count += 1
        cases[described, backward].us += spent

    for call, spent in zip(calls, us, strict=True):
        if within := _module_of(call):
            modules.setdefault(within, []).append((call, spent))
        elif call.described and (device.type == "cpu" or call.described.device.type != "cpu"):
            add(call.described, spent, call.described.cost.flops)
    for within, its in modules.items():
        assert within.described
        flops = sum(call.described.cost.flops for call, _ in its if call.described)
        add(within.described, sum(spent for _, spent in its), flops, within.has_backward)
    refused = (call.within.described for call in calls if call.within and not _module_of(call))
    notes += dict.fromkeys(
        f"{one.callee.title} cannot be replayed, so its operators stand for it: {one.callee.reason}."
        for one in refused
        if one
    )
    for operator in found.values():
        operator.cases.sort(key=lambda case: -case.us)
    return list(found.values())
