"""Checks impls on the arguments as they now are. Several phases do, each with its own inputs."""

import contextlib
import functools
import uuid
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from runner.core.outcome import Failure, StepKind
from runner.worker import randomness, torch_private
from runner.worker.arguments import Span, dense_tensors, is_dense
from runner.worker.checking import fingerprint, outputs, verdict
from runner.worker.checking.closeness import Mismatch
from runner.worker.checking.reference import ReferenceResult
from runner.worker.impls.binding import Work, bind, takes_arguments
from runner.worker.measurement import Measurement, Trial
from runner.worker.timers.base import TimedCall

STILL_WRITTEN = "it returned while another thread was still writing its result"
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
        expected = expect(m, sharing[0], probe) if sharing else None
        is_usable &= bool(expected or not sharing)
        for trial in sharing if expected else ():
            if trial.index in m.trials and expected:
                check_one(m, trial, expected, when, keep)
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
    positions, is_random = m.may_change(trial), m.reference_of(trial).is_random

    def undo() -> None:
        m.arguments.restore(positions)
        if is_random:
            randomness.seed(m.op_case)

    spared = list(map(Span.of, dense_tensors([m.arguments.values, m.captured.everything()])))

    def discard(result: Any) -> None:
        m.device.poison_output(_own_part(result, bound, spared))

    work = functools.partial(_made_dense, work, trial) if trial.is_lazy else work
    return TimedCall(work, undo if positions or is_random else None, bound, discard, takes_arguments(bound))


def fingerprint_of(m: Measurement, trial: Trial, result: Any) -> int:
    written = {position: m.arguments.values[position] for position in m.may_change(trial)}
    try:
        return fingerprint.digest(fingerprint.folded(outputs.of_call(result, bool(m.case.backward), written)))
    except (RuntimeError, TypeError):  # only the impl's `check` can read it
        return uuid.uuid4().int


def glimpse(result: Any) -> list[bytes]:
    return fingerprint.glimpse(outputs.plain_tensors(result))


def _made_dense(work: Work, trial: Trial) -> Any:
    result = work()
    for leaf in outputs.lazy_leaves(result, trial.impl.formats):
        with contextlib.suppress(RuntimeError, TypeError):  # only the impl's `check` can read it
            outputs.plain(leaf)
    return result


def expect(m: Measurement, trial: Trial, probe: str) -> ReferenceResult | None:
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


def check_one(
    m: Measurement, trial: Trial, expected: ReferenceResult, when: str = "", keep: bool = False
) -> None:
    with m.step(StepKind.IMPL, trial.index, slow=True, when=when):
        if not keep and (trial.call is None or remembers_its_inputs(m, trial) or not expected.probe):
            trial.call = None
            trial.call = bind_for_timing(m, trial)
        result = _call(m, trial)
        at_return = None if m.device.is_gpu else glimpse(result)
        if not trial.is_lazy and (lazy := outputs.lazy_leaves(result, trial.impl.formats)):
            trial.is_lazy, trial.bound.work = True, functools.partial(_made_dense, trial.bound.work, trial)
            kind = f"{type(lazy[0]).__module__}.{type(lazy[0]).__qualname__}"
            trial.timed.notes.append(
                f"its time includes making a {kind} dense, since `formats` does not list it"
            )
    if trial.index not in m.trials:
        return m.restore()

    mismatch, is_changing = None, at_return and at_return != glimpse(result)
    with m.step(StepKind.JUDGE, trial.index, when=when):
        try:
            fetched = m.device.fetch(result, m.op_case.dtype)
            found = verdict.verify(trial.impl, fetched, expected)
        except Mismatch as error:
            mismatch = STILL_WRITTEN if is_changing else str(error)
        else:
            record(trial, found, is_probe=bool(expected.probe))
            if not trial.right_results:  # the first check is on the declared inputs
                trial.right_results.add(fingerprint_of(m, trial, fetched))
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
        begun, result = perf_counter(), trial.bound.work()
        m.device.synchronize()
        trial.bound.call_s = trial.bound.call_s or perf_counter() - begun
        return result


def _reads_past_an_input(m: Measurement, trial: Trial, expected: ReferenceResult) -> bool:
    """Whether a wrong result becomes right when only the guard zones change, and then wrong again."""
    with m.arguments.guards.zeroed() as has_guards:
        if not (has_guards and _is_right(m, trial, expected)):
            return False
    return trial.index in m.trials and not _is_right(m, trial, expected)


def _is_right(m: Measurement, trial: Trial, expected: ReferenceResult) -> bool:
    is_right = False
    with m.step(StepKind.IMPL, trial.index, slow=True):
        try:
            result = m.device.fetch(_call(m, trial), m.op_case.dtype)
            is_right = verdict.verify(trial.impl, result, expected).is_telling
            m.device.poison_output(_own_part(result, trial.bound.source))
        except Exception:
            m.device.synchronize()
    m.restore()
    return is_right


def record(trial: Trial, found: verdict.Verdict, is_probe: bool) -> None:
    timed = trial.timed
    trial.is_telling |= found.is_telling
    timed.notes += sorted(found.notes - set(timed.notes))
    if found.max_error is not None and not is_probe:
        timed.max_error = max(found.max_error, timed.max_error or 0.0)


def _own_part(result: Any, work: Any, spared: Sequence[Span] = ()) -> Any:
    """A gradient may be the upstream one itself, which later calls need, as they do what is `spared`."""
    kept = [*map(Span.of, getattr(work, "upstream", ())), *spared]

    def is_own(leaf: Any) -> bool:
        return not is_dense(leaf) or not any(map(Span.of(leaf).overlaps, kept))

    return [leaf for leaf in torch_private.tree_leaves(result) if is_own(leaf)]
