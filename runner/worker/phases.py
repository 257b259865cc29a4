"""The phases of a case: make the inputs, check each impl, time those that are right, check again."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

from runner.core.case import Call
from runner.core.outcome import Failure, StepKind
from runner.worker import inputs, timing, torch_private
from runner.worker.arguments import Arguments
from runner.worker.checking import guards
from runner.worker.checking.probes import PROBES, Probes
from runner.worker.checks import bind_for_timing, check_each, remembers_its_inputs
from runner.worker.impls.binding import bind, require_gradient
from runner.worker.measurement import Measurement
from runner.worker.remembering import refuse_remembering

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
        m.arguments = Arguments(inputs.make(m.case.inputs, m.op_case, fresh=False), guarded=True)


def check_bounds(m: Measurement) -> None:
    """Each impl's first call, since one that overruns an unguarded tensor may corrupt the heap."""
    for trial in m.each():
        with m.step(StepKind.IMPL, trial.index, slow=True), torch_private.without_compiling():
            work = functools.partial(_bind_and_run, m, call := trial.impl.call)
            with guards.guarding_allocations():
                result = _discover(m, call, work) if _may_capture(call) else _quietly(work)
                m.device.synchronize()
            del result
            m.arguments.guards.check()
            if m.case.backward and not m.captured.parameters(call):
                require_gradient(m.arguments.values)
        m.restore()


def find_what_references_capture(m: Measurement) -> None:
    for trial in m.each():
        if _may_capture(reference := trial.impl.reference) and not m.captured.knows(reference):
            with m.step(StepKind.REFERENCE, trial.index, slow=True):
                _discover(m, reference, functools.partial(_bind_and_run, m, reference))
            m.restore()


def check(m: Measurement) -> None:
    check_each(m, list(m.each()))


def check_on_probes(m: Measurement) -> None:
    declared, probes = m.arguments, None
    if any(trial.impl.probes for trial in m.each()):
        with m.step(StepKind.INPUTS):
            probes = Probes(m.case, m.op_case, declared.values)
    if not probes:
        return
    for name in PROBES:
        for positive in (False, True):  # where the reference cannot take negative values, it may take these
            if trials := [trial for trial in m.each() if trial.impl.probes]:
                with m.step(StepKind.INPUTS):
                    m.arguments = declared  # which frees the last probe's copy
                    probes.write(name, positive)
                    m.arguments, m.inputs_varied = declared.resaved(), True
                if m.trials and check_each(m, trials, f"on fresh inputs from the probe `{name}`, ", name):
                    break
    m.arguments = declared
    declared.put_back()
    for trial in m.each():
        # A saved graph notices the writes, whether or not its impl was probed.
        if (trial.impl.probes and remembers_its_inputs(m, trial)) or m.case.backward == "only":
            with m.step(StepKind.IMPL, trial.index, slow=True):
                trial.call = None
                trial.call = bind_for_timing(m, trial)
            m.restore()


def check_on_fresh_inputs(m: Measurement) -> None:
    with m.step(StepKind.INPUTS):
        m.op_case = dataclasses.replace(m.op_case, seed=m.op_case.seed + FRESH_SEED)
        old = m.arguments
        m.arguments = old.overwritten_by(
            inputs.make(m.case.inputs, m.op_case, fresh=True, fixed=m.case.fixed)
        )
        if not m.arguments.same_as(old):
            m.inputs_varied = True
        elif not m.caches_would_show:
            m.note("the second check had the same inputs, so a cached result could pass")
        del old
    check_each(m, list(m.each()), "on fresh inputs after timing, ")


def note_what_the_checks_could_not_tell(m: Measurement) -> None:
    for trial in m.each():
        reference = m.reference_of(trial)
        trial.timed.notes += reference.notes
        if m.inputs_varied and not reference.varies:
            trial.timed.notes.append(
                "the reference's result does not depend on its inputs, so a constant passes"
            )
        elif not trial.is_telling:
            trial.timed.notes.append("the result is mostly rounding error, so the check says little")


PHASES: tuple[Callable[[Measurement], None], ...] = (
    skip,
    make_inputs,
    check_bounds,
    find_what_references_capture,
    check,
    check_on_probes,
    timing.warm_up,
    timing.refuse_busy_threads,
    timing.time,
    refuse_remembering,
    check_on_fresh_inputs,
    note_what_the_checks_could_not_tell,
)


def _may_capture(call: Call) -> bool:
    """Only a function that was given as an object has tensors that are someone else's."""
    return not isinstance(call.function, str)


def _bind_and_run(m: Measurement, call: Call) -> object:
    eager = dataclasses.replace(call, compile=None)
    takes_gradients = m.case.backward and not _may_capture(call)
    return bind(eager, m.op_case, m.arguments.values, m.backward_of(call) if takes_gradients else None)()


def _quietly(work: Callable[[], object]) -> object:
    with contextlib.suppress(Exception):  # the check will meet it again
        return work()
    return None


def _discover(m: Measurement, call: Call, work: Callable[[], object]) -> object:
    result, devices = m.captured.discover(call, functools.partial(_quietly, work), m.arguments.values)
    gpus = {device for device in devices if device.type not in ("cpu", "meta")}
    if gpus and m.op_case.device not in gpus:  # the timer would not wait for that work
        used = min(map(str, gpus))
        raise ValueError(f"it works on {used}, and the case is timed on {m.case.device.name}; pass `device`")
    return result
