"""The phases of a case: make the inputs, check each impl, time those that are right, check again."""

import dataclasses
import functools
from collections.abc import Callable

from runner.core.case import Call
from runner.core.outcome import Failure, StepKind
from runner.worker import inputs
from runner.worker.arguments import Arguments
from runner.worker.checking.reference import ReferenceResult
from runner.worker.impls.binding import bind, require_gradient
from runner.worker.measurement import Measurement, Trial
from runner.worker.timers import rounds
from runner.worker.timers.base import TimedCall

# Far from any seed that a user would also try.
FRESH_SEED = 1_000_003


def skip(m: Measurement) -> None:
    for trial in m.each():
        if trial.impl.skip:
            with m.step(StepKind.IMPL, trial.index, slow=True):
                if reason := m.ask(trial.impl.skip, trial.impl):
                    m.fail(Failure(trial.index, "skipped", str(reason)))


def make_inputs(m: Measurement) -> None:
    with m.step(StepKind.INPUTS):
        m.arguments = Arguments(inputs.make(m.case.inputs, m.op_case, fresh=False))


def find_captured_tensors(m: Measurement) -> None:
    """Only a function that was given as an object has any that are someone else's."""
    seen: set[int] = set()
    for trial in m.each():
        for kind, call in ((StepKind.REFERENCE, trial.impl.reference), (StepKind.IMPL, trial.impl.call)):
            if not isinstance(call.function, str) and id(call) not in seen and trial.index in m.trials:
                seen.add(id(call))
                with m.step(kind, trial.index, slow=True):
                    _discover(m, call)
                m.restore()
        if m.case.backward and trial.index in m.trials and not m.captured.parameters(trial.impl.call):
            with m.step(StepKind.IMPL, trial.index):
                require_gradient(m.arguments.values)


def check(m: Measurement) -> None:
    for trial in m.each():
        _check(m, trial, "")


def time(m: Measurement) -> None:
    timing, cold = m.case.timing, m.case.settings["cache"] == "cold"
    for trial in m.each():
        with m.step(StepKind.IMPL, trial.index, slow=True):
            rounds.warm_up(trial.bound, m.timer, timing)
            trial.timed.notes += m.timer.prepare(trial.bound)
        m.arguments.restore(trial.impl.inplace)

    def turn(index: int) -> tuple[float, float] | None:
        with m.step(StepKind.IMPL, index):
            times = m.timer.sample(m.trials[index].bound, timing, cold)
            m.trials[index].bound.reset()
            return times
        return None

    m.note(*rounds.take_turns([trial.timed for trial in m.each()], turn, timing), *m.device.warnings())
    if set(m.arguments.changed()).difference(*(trial.impl.inplace for trial in m.each())):
        m.note("an impl changed the inputs while they were being timed")
    m.restore()


def check_what_was_set_up(m: Measurement) -> None:
    """The next phase runs each `setup` anew, which would hide what its callable has come to remember."""
    for trial in m.each():
        if trial.impl.call.setup:
            _check(m, trial, "after timing, ")


def check_on_fresh_inputs(m: Measurement) -> None:
    m.references.clear()
    with m.step(StepKind.INPUTS):
        m.op_case = dataclasses.replace(m.op_case, seed=m.op_case.seed + FRESH_SEED)
        old = m.arguments
        m.arguments = old.overwritten_by(inputs.make(m.case.inputs, m.op_case, fresh=True))
        if m.arguments.same_as(old):
            m.note("the second check had the same inputs, so a cached result could pass")
        del old
    for trial in m.each():
        trial.call = None
        _check(m, trial, "on fresh inputs after timing, ")
    m.references.clear()


PHASES: tuple[Callable[[Measurement], None], ...] = (
    skip,
    make_inputs,
    find_captured_tensors,
    check,
    time,
    check_what_was_set_up,
    check_on_fresh_inputs,
)


def _discover(m: Measurement, call: Call) -> None:
    args, eager = m.arguments.values, dataclasses.replace(call, compile=None)
    devices = m.captured.discover(call, lambda: bind(eager, m.op_case, args)(), args)
    gpus = {device for device in devices if device.type not in ("cpu", "meta")}
    if gpus and m.op_case.device not in gpus:  # the timer would not wait for that work
        used = min(map(str, gpus))
        raise ValueError(f"it works on {used}, and the case is timed on {m.case.device.name}; pass `device`")


def _check(m: Measurement, trial: Trial, when: str) -> None:
    reference = trial.impl.reference
    if id(reference) not in m.references:
        with m.step(StepKind.REFERENCE, trial.index, slow=True):
            parameters = m.captured.parameters(reference) if m.case.backward else None
            m.references[id(reference)] = ReferenceResult(
                reference, m.op_case, m.arguments, parameters, m.device.fetch
            )
            m.device.synchronize()
        m.captured.restore()
    if trial.index in m.trials:
        with m.step(StepKind.IMPL, trial.index, slow=True, when=when):
            trial.call = trial.call or _bind(m, trial)
            with m.device.poisoned_memory():
                result = trial.call.work()
    if trial.index in m.trials:
        with m.step(StepKind.JUDGE, trial.index, when=when):
            try:
                fetched = m.device.fetch(result, m.op_case.dtype)
                m.references[id(reference)].verify(trial.impl, fetched, trial.timed)
                for observer in m.observers:
                    observer.on_right_result(m, trial, fetched)
            finally:
                m.device.poison_output(result)
    m.restore()


def _bind(m: Measurement, trial: Trial) -> TimedCall:
    impl = trial.impl
    parameters = m.captured.parameters(impl.call) if m.case.backward else None
    work = bind(impl.call, m.op_case, m.arguments.values, parameters)
    m.timer.admit(work)
    if m.case.settings.get("cuda_graph"):
        work = m.timer.as_graph(work)
        # A kernel that escaped the capture has run once, and left the right answer.
        m.device.poison_output(work())
        m.restore()
    return TimedCall(work, functools.partial(m.arguments.restore, impl.inplace) if impl.inplace else None)
