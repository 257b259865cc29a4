"""The worker's side of a search. A case stays open, so its configs share the inputs and the reference.

A try is two requests, since workers compile together but are timed one at a time.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Sequence
from time import perf_counter

from runner.core.case import Case
from runner.core.outcome import StepKind, Timed, Tried
from runner.core.space import Config
from runner.worker import checks, measure, phases
from runner.worker.checking.reference import ReferenceResult
from runner.worker.impls.lookup import find
from runner.worker.measurement import Measurement, Trial
from runner.worker.observers.isolation import Isolation
from runner.worker.observers.provenance import Provenance
from runner.worker.service import ObserverSpec, Worker

# A config is dropped if its checked call takes so many times as long as the best one's, and so much more.
FAR_SLOWER, FAR_SLOWER_S = 3, 1e-3
# But a call may only have waited for a core, for about this long. It then gets another.
STALL_S = 0.02
# It is dropped after two samples if they are so many times the best time.
SLOWER = 1.5
FEWEST_SAMPLES, MOST_SAMPLES, SAMPLING_S = 3, 9, 0.03


def defaults(worker: Worker, case: Case, index: int) -> Config:
    """The values that the impl's params have when nobody gives them."""
    impl, given = case.impls[index], {}
    with contextlib.suppress(*worker.caught):  # a try will say so
        parameters = {} if impl.call.source else inspect.signature(find(impl.call.function)).parameters
        given = {name: one.default for name, one in parameters.items()}
    found = {}
    for name, value in (given | impl.call.kwargs).items():
        # The parent has no torch, so any other object must be one that it sent.
        if name in impl.space.params and isinstance(value, int | float | str | None):
            found[name] = value
        elif name in impl.space.params:
            for one in impl.space.params[name]:
                if str(one) == str(value):
                    found[name] = one
    return found


def prepare(
    worker: Worker, config: Config, timeout_s: float, opening: tuple[Case, int, Sequence[ObserverSpec]] | None
) -> Tried:
    """Compiles a config, by its first call. The first request of a search is `opening`."""
    if opening:
        worker.held = tryout = _Tryout(worker, *opening)
        if not tryout.open():
            return Tried(spent=tryout.m.finished.spent, is_hopeless=True)
    return _held(worker).prepare(config, timeout_s)


def time(worker: Worker, best_s: float, best_call_s: float) -> Tried:
    """Checks and times the config that was prepared. The two are the least of the search so far."""
    return _held(worker).time(best_s, best_call_s)


def close(worker: Worker) -> Tried:
    m = _held(worker).m
    with measure.harnessed(m):
        worker.let_go()
    return Tried(spent=m.finished.spent or m.timer.slows_launches)


class _Tryout(contextlib.ExitStack):
    def __init__(self, worker: Worker, case: Case, index: int, extra: Sequence[ObserverSpec]) -> None:
        super().__init__()
        observers = [*map(worker.make, worker.observers), Isolation(), Provenance(), *map(worker.make, extra)]
        self.m, self._impl = Measurement(worker, case, [index], observers), case.impls[index]
        self._expected: ReferenceResult | None = None
        self._first_s = 0.0

    def open(self) -> bool:
        m = self.m
        with measure.harnessed(m):
            measure.enter(m, self)
            phases.make_inputs(m)
            phases.find_what_references_capture(m)
            for trial in m.each():
                self._expected = checks.expect(m, trial, probe="")
            m.timer.start_clock()
        self._captured = m.captured
        return bool(m.trials)

    def prepare(self, config: Config, timeout_s: float) -> Tried:
        m, begun = self.m, perf_counter()
        impls, timing = (
            (*m.case.impls, self._impl.at(config)),
            dataclasses.replace(m.case.timing, timeout_s=timeout_s),
        )
        m.case, m.captured = dataclasses.replace(m.case, impls=impls, timing=timing), self._captured.fork()
        m.trials.clear()
        index = len(impls) - 1
        m.trials[index] = Trial(index, impls[index], Timed(index))
        with measure.harnessed(m):
            phases.skip(m)
            phases.check_bounds(m)
            for trial in (
                m.each() if self._impl.call.compile is not None else ()
            ):  # that call was an eager one
                with m.step(StepKind.IMPL, trial.index, slow=True):
                    checks.bind_for_timing(m, trial).work()
                m.restore()
        self._first_s = perf_counter() - begun
        return Tried(call_s=self._first_s, spent=m.finished.spent)

    def time(self, best_s: float, best_call_s: float) -> Tried:
        m, tried = self.m, Tried()
        with measure.harnessed(m):
            for trial in m.each():
                assert self._expected
                m.arguments.guards.next_pattern()
                checks.check_one(m, trial, self._expected)
            for trial in m.each():
                tried.seconds = tried.call_s = min(trial.bound.call_s, self._first_s)
                limit_s = FAR_SLOWER * best_call_s + FAR_SLOWER_S
                with m.step(StepKind.IMPL, trial.index):
                    if tried.call_s < limit_s + STALL_S:
                        again_s = m.timer.back_to_back(trial.bound, 1).seconds
                        tried.seconds = tried.call_s = trial.bound.call_s = min(tried.call_s, again_s)
                    if tried.call_s < limit_s:
                        tried.seconds, tried.samples = self._sampled(trial, best_s)
                m.restore()
            if m.trials and tried.seconds < best_s:  # a wrong leader would mislead the search
                phases.check_on_probes(m)
        m.trials.clear()
        tried.spent = m.finished.spent
        return tried

    def _sampled(self, trial: Trial, best_s: float) -> tuple[float, int]:
        """The least sample, since noise only adds time, and how many there were."""
        m, call, samples = self.m, trial.bound, list[float]()
        m.timer.prepare(call)
        deadline = perf_counter() + SAMPLING_S
        while len(samples) < FEWEST_SAMPLES or (len(samples) < MOST_SAMPLES and perf_counter() < deadline):
            seconds, result, _ = m.timer.work_time(call, m.case.timing, m.case.settings["cache"] == "cold")
            samples.append(max(seconds, 1e-9))
            call.discard(result)
            del result
            if samples[1:] and min(samples) > SLOWER * best_s:
                break
        return min(samples), len(samples)


def _held(worker: Worker) -> _Tryout:
    assert isinstance(worker.held, _Tryout)
    return worker.held
