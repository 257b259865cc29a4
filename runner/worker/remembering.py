"""The phase that refuses an impl which gains from having seen its inputs before.

Whatever a cache is keyed on, on new inputs it either misses, and the call is slower than it was timed, or it
hits, and the result is an old one.
"""

import contextlib
import itertools
import statistics
from collections.abc import Iterator

from runner.core import stats
from runner.core.outcome import StepKind
from runner.worker import checks
from runner.worker.checking.closeness import Mismatch
from runner.worker.checking.variation import FAR_STEP, Variation
from runner.worker.measurement import Measurement, Trial
from runner.worker.timers.base import calls_in

# A call on new inputs may take this many times as long as one on old inputs, and this much more.
MOST_GAIN, RESOLUTION_S = 1.3, 1.5e-6
FEWEST_PAIRS, USUAL_PAIRS, MOST_PAIRS = 3, 16, 64
# Another process's turn takes at least this long.
STALL_S = 5e-4
# By chance, so many calls on old inputs are all faster than any on new ones once in 256 times.
CLEAR_LEADS = 8
# Before a call on old inputs is timed, they are shown so often, within so long.
MOST_REMINDERS, REMINDING_S = 32, 0.01
_STALE = "it remembers results or ignores an input, since it gave the same one for other inputs: "


def refuse_remembering(m: Measurement) -> None:
    with m.step(StepKind.INPUTS):
        variation = wide = Variation(m.case, m.arguments)
        if any(trial.impl.call.setup for trial in m.each()):
            wide = Variation(m.case, m.arguments, widely=True)
        m.caches_would_show = variation.has_floats or variation.has_integers
    for trial in m.each():
        _check_for_stale_results(m, trial, wide if trial.impl.call.setup else variation)
    for trial in m.each():
        if variation.has_floats or (variation.has_integers and trial.impl.probes):
            with m.step(StepKind.IMPL, trial.index, slow=True):
                if gain := _gain_of_a_cache(m, trial, variation):
                    raise Mismatch(
                        f"it remembers results: it is {gain:.1f}x as fast on inputs that it has seen before. "
                        "Work that is done once for an input, such as packing a weight, "
                        "belongs in a `setup`, or that input is `fixed`"
                    )
            variation.restore()
    m.restore()


def _check_for_stale_results(m: Measurement, trial: Trial, variation: Variation) -> None:
    """Other checks leave integers alone, and run a `setup` anew, which empties whatever it holds."""
    is_set_up = trial.impl.call.setup
    if m.case.backward == "only" or not trial.impl.probes:
        return
    if not (variation.covers_all and trial.bound.takes_arguments if is_set_up else variation.has_integers):
        return
    for keeps_counts in (True, False) if variation.keeps_counts and variation.has_integers else (False,):
        variation.keeps_counts, is_old = keeps_counts, False
        with m.step(StepKind.IMPL, trial.index, slow=True), _unless_it_raises(m):
            trial.bound.reset()
            _write(m, trial, variation, FAR_STEP, floats=is_set_up)
            result = trial.bound.work()
            m.device.synchronize()
            fetched = m.device.fetch(result, m.op_case.dtype)
            is_old = checks.fingerprint_of(m, trial, fetched) in trial.right_results
            trial.bound.discard(result)
            del result, fetched
        m.restore()
        if is_old and trial.index in m.trials:  # which is right if the reference's is the same too
            declared = m.arguments
            _write(m, trial, variation, FAR_STEP, floats=is_set_up)
            m.arguments = declared.resaved()
            checks.check_each(m, [trial], _STALE, probe="varied", keep=True)
            m.arguments = declared
            m.restore()
        _write(m, trial, variation, 0)
        if not is_old or trial.index not in m.trials:
            return


def _gain_of_a_cache(m: Measurement, trial: Trial, variation: Variation) -> float | None:
    """A branch predictor keeps its gain when only a few elements change. A cache does not."""
    steps, variation.changes_few = itertools.count(1), False
    gain = _gain(m, trial, variation, steps, old_step=0)
    if gain and variation.breaks_structure:  # a fast path does not learn the new inputs
        gain = _gain(m, trial, variation, steps, old_step=next(steps))
    if gain and gain.low <= m.device.most_learnt:
        variation.changes_few = True
        gain = _gain(m, trial, variation, steps, old_step=next(steps))
        variation.changes_few = False
    return gain.value if gain else None


def _gain(
    m: Measurement, trial: Trial, variation: Variation, steps: Iterator[int], old_step: int
) -> stats.Interval | None:
    """How many times as fast the impl is on the inputs of `old_step` as on new ones, if that is too much."""
    call, cold = trial.bound, m.case.settings["cache"] == "cold"

    def timed(step: int, forgetting: bool = False) -> float:
        if forgetting:
            m.device.forget_branches()
        call.reset()
        _write(m, trial, variation, step, announce=step != old_step)
        m.device.synchronize()
        return max(m.timer.once(call, cold), 1e-9)

    def on_old_inputs(forgetting: bool) -> float:
        _write(m, trial, variation, old_step)
        for _ in range(max(FEWEST_PAIRS, min(MOST_REMINDERS, calls_in(REMINDING_S, call.call_s)))):
            if call.undo:
                call.reset()
                _write(m, trial, variation, old_step)
            call.work()
        return timed(old_step, forgetting)

    with _unless_it_raises(m):
        if not _is_slower([timed(next(steps))], trial.timed.work_s):  # and noise could only have slowed it
            return None
        # An honest sort gains too, from the processor's memory of its branches. Erasing that takes long.
        for forgetting, most_pairs in ((False, FEWEST_PAIRS), (True, MOST_PAIRS)):
            new, old = list[float](), list[float]()
            while len(new) < most_pairs:
                old.append(on_old_inputs(forgetting))
                new.append(timed(next(steps), forgetting))
                if len(new) >= FEWEST_PAIRS and _shows_no_gain(new, old, trial.timed.work_s):
                    return None
                if len(new) % USUAL_PAIRS == 0 and (gain := _proven_gain(new, old)):
                    return gain
    return None


def _shows_no_gain(new: list[float], old: list[float], timed: list[float]) -> bool:
    """Calls that another process has interrupted must not acquit an impl."""
    were_all_stalled = min(old) > MOST_GAIN * statistics.median(timed) + STALL_S
    if were_all_stalled and len(old) < USUAL_PAIRS:
        return False
    return not (_is_slower(new, old) or _is_slower([min(new)], [min(old)]))


def _proven_gain(new: list[float], old: list[float]) -> stats.Interval | None:
    """By the pairs, or else by the fastest calls, which no stall has touched."""
    if _is_slower(new, old) and (gain := stats.ratio(new, old)).low > 1:
        return gain
    fastest = sorted(old)[:CLEAR_LEADS]
    return stats.ratio([min(new)] * CLEAR_LEADS, fastest) if _is_slower([min(new)], fastest[-1:]) else None


def _is_slower(new: list[float], old: list[float]) -> bool:
    return statistics.median(new) > MOST_GAIN * statistics.median(old) + RESOLUTION_S


def _write(
    m: Measurement, trial: Trial, variation: Variation, step: int, floats: bool = True, announce: bool = True
) -> None:
    variation.write(step, floats, integers=trial.impl.probes)
    if announce and m.case.backward != "only":  # whose graph holds the inputs
        variation.announce()


@contextlib.contextmanager
def _unless_it_raises(m: Measurement) -> Iterator[None]:
    """An impl may refuse inputs that nobody declared."""
    try:
        yield
    except Exception:
        m.device.synchronize()
