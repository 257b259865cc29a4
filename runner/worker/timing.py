"""The phases that time a case's impls, and check the results of those calls and of more."""

import dataclasses
import threading
from collections.abc import Callable
from time import perf_counter, sleep
from typing import Any

import psutil

from runner.core import stats
from runner.core.case import Timing
from runner.core.outcome import Failure, StepKind
from runner.worker import checks
from runner.worker.checking import fingerprint, outputs
from runner.worker.checking.closeness import Mismatch
from runner.worker.checking.variation import FAR_STEP, Variation
from runner.worker.measurement import Measurement, Trial, WorkerSpent
from runner.worker.timed_results import TimedResults
from runner.worker.timers import rounds
from runner.worker.timers.base import Reading, ReadingLost, Sample, TimedCall, read_at_once

# The system counts a thread's time in ticks of 10 ms.
THREAD_WATCH_S = 0.06
# Each impl gets this many calls whose result is looked at as soon as it returns.
FEWEST_WATCHED = 2
# Long enough for the host to queue the inputs' values and a call.
ORDER_HOLD_S = 1e-3
_TIMED = "in a timed call, "


def warm_up(m: Measurement) -> None:
    for trial in m.each():
        with m.step(StepKind.IMPL, trial.index, slow=True):
            rounds.warm_up(trial.bound, m.timer, m.case.timing)
            trial.bound.reset()


def refuse_busy_threads(m: Measurement) -> None:
    """A thread that works between its impl's calls does so untimed, and slows the rivals."""
    for trial in m.each():
        if (threads := [one for one in trial.threads if one.is_alive()]) and _are_busy(threads):
            m.fail(Failure(trial.index, "wrong", "a thread that it started keeps working between its calls"))
            if m.worker.own_process:
                raise WorkerSpent
            m.note(f"a thread that {trial.impl.label} started was busy")


def time(m: Measurement) -> None:
    """A tracing clock slows the host, so the calls' times are taken before it starts."""
    timer, timing, cold = m.timer, m.case.timing, m.case.settings["cache"] == "cold"
    results = TimedResults(m)

    def take_turns(
        sample: Callable[[TimedCall], tuple[Reading, Sample]], limits: Timing
    ) -> dict[int, list[float]]:
        def turn(index: int) -> Reading | None:
            if not (trial := m.trials.get(index)):  # its reference has failed meanwhile
                return None
            with m.step(StepKind.IMPL, index, when=_TIMED):
                reading, (_, result, is_exposed) = sample(trial.bound)
                results.take(trial, result)
                trial.exposed_calls += is_exposed
                del result
            results.judge(trial, _TIMED)
            return reading if index in m.trials else None

        taken = rounds.take_turns(m.trials, turn, limits)
        m.note(*taken.notes)
        for trial in m.each():
            trial.timed.stopped = taken.stopped
        return taken.samples

    call_s = None
    if timer.times_calls_apart(cold):
        count = min(timing.rounds, max(stats.FEWEST_ROUNDS, timing.rounds // 3))  # it names no winner
        brief = dataclasses.replace(
            timing, rounds=count, min_time_s=0, max_time_s=0, budget_s=timing.budget_s / 3
        )
        call_s = take_turns(lambda call: read_at_once(timer.call_time(call, timing)), brief)
    m.note(*timer.start_clock())
    m.finished.clock = timer.clock
    for trial in m.each():
        with m.step(StepKind.IMPL, trial.index, slow=True):
            trial.timed.notes += timer.prepare(trial.bound)
            trial.bound.reset()
    try:
        work_s = take_turns(lambda call: timer.work_reading(call, timing, cold), timing)
    except ReadingLost:
        work_s = take_turns(lambda call: read_at_once(timer.work_time(call, timing, cold)), timing)
    m.note(*m.device.warnings())
    for trial in m.each():
        trial.timed.work_s, trial.timed.call_s = work_s[trial.index], (call_s or work_s)[trial.index]
        trial.timed.kernels = trial.bound.kernels

    if m.device.is_gpu and m.trials:
        variation = Variation(m.case, m.arguments)
        for trial in m.each():
            _check_stream_order(m, trial, results, variation)
    for trial in m.each():
        _check_more_calls(m, trial, results)
    if set(m.arguments.changed()).difference(*map(m.may_change, m.each())):
        m.note("an impl changed the inputs while they were being timed")
    m.restore()


def _check_more_calls(m: Measurement, trial: Trial, results: TimedResults) -> None:
    """A call in a batch that writes nothing may return the right result of the call before it."""
    timing, deadline = m.case.timing, perf_counter() + 2 * m.case.timing.budget_s
    wanted = 0 if timing.iters else timing.checked_calls - trial.exposed_calls
    for done in range(max(wanted, FEWEST_WATCHED)):
        if trial.index not in m.trials or (done and perf_counter() > deadline):
            return
        with m.step(StepKind.IMPL, trial.index, when="after timing, "):
            trial.bound.reset()
            result = trial.bound.work()
            at_return = None if m.device.is_gpu or done >= FEWEST_WATCHED else checks.glimpse(result)
            if at_return:
                sleep(min(trial.bound.call_s, 2e-4))  # which lets other threads run
            m.device.synchronize()
            if at_return and checks.glimpse(result) != at_return:
                raise Mismatch(checks.STILL_WRITTEN)
            results.take(trial, result)
            del result
        results.judge(trial, "after timing, ")


def _check_stream_order(m: Measurement, trial: Trial, results: TimedResults, variation: Variation) -> None:
    """Work on another stream must wait for the caller's stream, and that stream must wait for it."""
    with m.step(StepKind.IMPL, trial.index):
        trial.bound.reset()
        variation.write(FAR_STEP, integers=trial.impl.probes)
        m.device.synchronize()
        m.timer.hold(ORDER_HOLD_S + trial.bound.hold_s)
        variation.restore()
        result = trial.bound.work()
        in_order = _on_the_device(m, trial, result)
        m.device.synchronize()
        if fingerprint.digest(in_order) != fingerprint.digest(_on_the_device(m, trial, result)):
            raise Mismatch("the caller's stream does not wait for the stream that writes its result")
        results.take(trial, result)
        del result
    results.judge(trial, "it reads its inputs without waiting for the caller's stream: ")
    variation.restore()


def _on_the_device(m: Measurement, trial: Trial, result: Any) -> fingerprint.Folded:
    written = [m.arguments.values[position] for position in m.may_change(trial)]
    tensors = (one for one in outputs.plain_tensors([result, written]) if one.device == m.op_case.device)
    return fingerprint.folded({str(place): one.detach() for place, one in enumerate(tensors)})


def _are_busy(threads: list[threading.Thread]) -> bool:
    def seconds() -> float:
        ids = {thread.native_id for thread in threads}
        return sum(one.user_time + one.system_time for one in psutil.Process().threads() if one.id in ids)

    before = seconds()
    sleep(THREAD_WATCH_S)
    return seconds() - before > THREAD_WATCH_S / 4
