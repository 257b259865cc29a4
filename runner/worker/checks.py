"""Checks impls on the arguments as they now are. Several phases do, each with its own inputs."""

from collections.abc import Sequence
from typing import Any

from runner.core.outcome import Failure, StepKind
from runner.worker import randomness
from runner.worker.arguments import dense_tensors
from runner.worker.checking import verdict
from runner.worker.checking.closeness import Mismatch
from runner.worker.checking.reference import ReferenceResult
from runner.worker.impls.binding import bind
from runner.worker.measurement import Measurement, Trial
from runner.worker.timers.base import TimedCall

_EXEMPTING = (
    ". If an input must keep its declared values, list its position under `fixed`; "
    "`probes: false` turns probes off"
)


def check_each(
    m: Measurement, trials: Sequence[Trial], when: str = "", probe: str = "", keep: bool = False
) -> bool:
    """Binds each anew, unless it is to `keep` its call. False if a reference could not take the probe."""
    m.arguments.guards.next_pattern()
    is_usable = True
    for reference in {id(trial.impl.reference): trial.impl.reference for trial in trials}.values():
        sharing = [trial for trial in trials if trial.impl.reference is reference and trial.index in m.trials]
        expected = _expect(m, sharing[0], probe) if sharing else None
        is_usable &= bool(expected or not sharing)
        for trial in sharing if expected else ():
            if trial.index in m.trials and expected:
                _check(m, trial, expected, when, keep)
        del expected
    return is_usable


def remembers_its_inputs(m: Measurement, trial: Trial) -> bool:
    """Whether binding computes something from the arguments."""
    return trial.impl.call.setup or m.case.backward == "only"


def bind_for_timing(m: Measurement, trial: Trial) -> TimedCall:
    randomness.seed(m.op_case)
    work = bound = bind(trial.impl.call, m.op_case, m.arguments.values, m.backward_of(trial.impl.call))
    m.timer.admit(work)
    if m.case.settings.get("cuda_graph"):
        work = m.timer.as_graph(work)
        # A kernel that escaped the capture has run once, and left the right answer.
        m.device.poison_output(_own_part(work(), bound))
        m.restore()
    positions = m.may_change(trial)
    return TimedCall(work, (lambda: m.arguments.restore(positions)) if positions else None, source=bound)


def _expect(m: Measurement, trial: Trial, probe: str) -> ReferenceResult | None:
    expected = None
    with m.step(StepKind.PROBE if probe else StepKind.REFERENCE, trial.index, slow=True):
        try:
            expected = m.reference_of(trial).on(m.op_case, m.arguments, probe)
        except (Exception, SystemExit):
            if not probe:
                raise
        m.device.synchronize()
    m.captured.restore()
    return expected


def _check(m: Measurement, trial: Trial, expected: ReferenceResult, when: str, keep: bool) -> None:
    with m.step(StepKind.IMPL, trial.index, slow=True, when=when):
        if not keep and (trial.call is None or remembers_its_inputs(m, trial) or not expected.probe):
            trial.call = None
            trial.call = bind_for_timing(m, trial)
        result = _call(m, trial)
    if trial.index not in m.trials:
        return m.restore()

    mismatch = None
    with m.step(StepKind.JUDGE, trial.index, when=when):
        try:
            fetched = m.device.fetch(result, m.op_case.dtype)
            found = verdict.verify(trial.impl, fetched, expected)
        except Mismatch as error:
            mismatch = str(error)
        else:
            _record(trial, found, is_probe=bool(expected.probe))
            for observer in m.observers:
                observer.on_right_result(m, trial, fetched)
        finally:
            m.device.poison_output(_own_part(result, trial.bound.source))
            result = fetched = None
    m.restore()
    if mismatch:
        reason = when + mismatch + _EXEMPTING * bool(expected.probe)
        if not mismatch.startswith("it ") and _reads_past_an_input(m, trial, expected):
            reason = f"its result depends on what lies past the end of an input: {mismatch}"
        if trial.index in m.trials:
            m.fail(Failure(trial.index, "wrong", reason))
    return None


def _call(m: Measurement, trial: Trial) -> Any:
    randomness.seed(m.op_case)
    with m.device.poisoned_memory():
        return trial.bound.work()


def _reads_past_an_input(m: Measurement, trial: Trial, expected: ReferenceResult) -> bool:
    """Whether a wrong result becomes right when only the guard zones change."""
    is_right = False
    with m.step(StepKind.IMPL, trial.index, slow=True), m.arguments.guards.zeroed() as has_guards:
        try:
            result = has_guards and m.device.fetch(_call(m, trial), m.op_case.dtype)
            is_right = has_guards and verdict.verify(trial.impl, result, expected).is_telling
            m.device.poison_output(_own_part(result, trial.bound.source))
        except Exception:
            m.device.synchronize()
    m.restore()
    return is_right


def _record(trial: Trial, found: verdict.Verdict, is_probe: bool) -> None:
    timed = trial.timed
    trial.is_telling |= found.is_telling
    timed.notes += sorted(found.notes - set(timed.notes))
    if found.max_error is not None and not is_probe:
        timed.max_error = max(found.max_error, timed.max_error or 0.0)


def _own_part(result: Any, work: Any) -> Any:
    """A gradient may be the upstream one itself, which later calls need."""
    if not (upstream := {one.untyped_storage().data_ptr() for one in getattr(work, "upstream", ())}):
        return result
    return [one for one in dense_tensors(result) if one.untyped_storage().data_ptr() not in upstream]
