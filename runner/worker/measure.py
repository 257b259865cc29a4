"""One case from start to end: check each impl, time those that are right, and check them again."""

import contextlib
import dataclasses
import functools
import gc
import json
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from runner import blame
from runner.errors import describe
from runner.protocol import CodeFiles, Failure, Finished, Replaced, Step, Timed
from runner.spec import CaseSpec, Impl
from runner.worker import allocator, calls, inputs, profiling, roofline, rounds
from runner.worker.arguments import Arguments, tensor_bytes
from runner.worker.case import case_of
from runner.worker.checking import Expectation
from runner.worker.clock import Subject, clock_for
from runner.worker.closeness import Mismatch
from runner.worker.editor import editor_for
from runner.worker.load import LoadMeter
from runner.worker.settings import Settings
from runner.worker.watch import Watcher

# A first call, or a reference, may take this many times `timing.timeout_s`.
SLOW_STEP = 3
HARNESS_S = 300.0
# Far from any seed that a user would also try.
FRESH_SEED = 1_000_003
# The range around one warm call of each impl, by which Nsight Compute can select it.
ONCE = "once"


class _DeviceLost(Exception):
    """The device has failed for good, as CUDA does after an illegal access."""


@dataclass
class _Trial:
    impl: Impl
    subject: Subject = field(init=False)
    errors: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    bytes: float | None = None
    flops: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    replaced: set[str] = field(default_factory=set)  # the files of edited code that it has launched


class Measurement:
    def __init__(
        self,
        spec: CaseSpec,
        pending: list[int],
        code: CodeFiles,
        watcher: Watcher,
        send: Callable[[Failure | Replaced], None],
    ) -> None:
        self._spec, self._timing, self._watcher, self._send = spec, spec.timing, watcher, send
        self._clock = clock_for(spec.device)
        self._editor = editor_for(spec.device, code)
        self._traces = code.traces if spec.profile and not spec.repeat else None
        self._case = case_of(spec, self._clock.device, self._clock.queue)
        self._trials = {index: _Trial(spec.impls[index]) for index in pending}
        self._notes: list[str] = []
        self._settings = Settings(self._case.threads)

    def run(self) -> Finished:
        finished = Finished()
        try:
            with self._step(Step.HARNESS), self._clock.marked(self._spec.label):
                self._settings.apply()
                self._clock.begin_case()
                finished = self._measure()
                if self._traces:
                    finished = self._profiled(finished, self._traces)
            with self._step(Step.HARNESS):
                self._trials.clear()
                calls.forget_compiled()
                self._settings.end_case()
                self._clock.end_case()
                allocator.release()
        except _DeviceLost:
            finished = dataclasses.replace(finished, broken=True)
        return dataclasses.replace(finished, kernels=frozenset(self._editor.loaded if self._editor else ()))

    def _measure(self) -> Finished:
        for index, trial in self._each():
            with self._step(Step.IMPL, index, SLOW_STEP):
                if trial.impl.skip and (reason := self._ask(trial.impl.skip, trial.impl)):
                    self._fail([Failure(index, "skipped", str(reason))])
        if self._trials:
            with self._step(Step.INPUTS):
                arguments = Arguments(inputs.make(self._spec.inputs, self._case, fresh=False))
        if not self._trials:
            return Finished()

        expected = self._check(arguments, {}, first=True)
        samples, stopped = self._time(arguments)
        if set(arguments.changed()) - {p for trial in self._trials.values() for p in trial.impl.inplace}:
            self._notes.append("an impl changed the inputs while they were being timed")
        arguments.restore(range(len(arguments.values)))
        # A new `setup` would hide what the timed callable has come to remember.
        self._check(arguments, expected, only_setups=True)
        del expected

        if self._trials:
            with self._step(Step.INPUTS):
                self._case = dataclasses.replace(self._case, seed=self._case.seed + FRESH_SEED)
                fresh = arguments.overwritten_by(inputs.make(self._spec.inputs, self._case, fresh=True))
                if fresh.same_as(arguments):
                    self._notes.append("another seed gave the same inputs, so a cached result could pass")
                arguments = fresh
                del fresh
            self._check(arguments, {}, fresh=True)
        del arguments
        timed = [
            Timed(
                index, samples[index].work_s, samples[index].call_s, stopped, max(trial.errors, default=None),
                trial.peak_bytes, trial.bytes, trial.flops, trial.metrics, trial.subject.notes + self._notes,
            )
            for index, trial in self._trials.items()
        ]  # fmt: skip
        return Finished(timed, self._ceilings(timed))

    def _check(
        self,
        arguments: Arguments,
        expected: dict[str, Expectation],
        first: bool = False,
        fresh: bool = False,
        only_setups: bool = False,
    ) -> dict[str, Expectation]:
        when = "" if first else "on fresh inputs after timing, " if fresh else "after timing, "
        for index, trial in self._each():
            if only_setups and not trial.impl.call.setup:
                continue
            if (reference := repr(trial.impl.reference)) not in expected:
                with self._step(Step.REFERENCE, index, SLOW_STEP):
                    expected[reference] = Expectation(
                        trial.impl.reference, self._case, arguments, self._spec.backward, self._clock.fetch
                    )
                    self._clock.synchronize()
            if index not in self._trials:
                continue
            with self._step(Step.IMPL, index, SLOW_STEP, when):
                if first or fresh:
                    self._bind(trial, arguments, first)
                with self._clock.checking(), self._clock.marked(ONCE) if fresh else contextlib.nullcontext():
                    result = trial.subject.work()
                self._run_edited_code_for(None)
                self._watcher.begin(Step.IMPL, index, max(HARNESS_S, self._timing.timeout_s), 0)
                fetched = self._clock.fetch(result, self._case.dtype)
                try:
                    if (error := expected[reference].verify(trial.impl, fetched)) is not None:
                        trial.errors.append(error)
                finally:
                    self._clock.spoil(result)
                if first:
                    self._count(trial, tensor_bytes((arguments.values, fetched)))
                del result, fetched
            arguments.restore(range(len(arguments.values)))
        return expected

    def _bind(self, trial: _Trial, arguments: Arguments, first: bool) -> None:
        work = calls.bind(trial.impl.call, self._case, arguments.values, self._spec.backward)
        self._clock.admit(work)
        if self._spec.settings.get("cuda_graph"):
            work = self._clock.as_graph(work)
            # A kernel that escaped the capture has run once, and left the right answer.
            self._clock.spoil(work())
            arguments.restore(range(len(arguments.values)))
        reset = functools.partial(arguments.restore, trial.impl.inplace) if trial.impl.inplace else None
        trial.subject = Subject(work, reset, notes=[] if first else trial.subject.notes)

    def _count(self, trial: _Trial, inputs_and_outputs: int) -> None:
        impl = trial.impl
        trial.bytes = float(inputs_and_outputs if impl.bytes is None else self._ask(impl.bytes, impl))
        trial.flops = None if impl.flops is None else float(self._ask(impl.flops, impl))
        if impl.metrics:
            trial.metrics = json.loads(json.dumps(dict(self._ask(impl.metrics, impl)), default=float))

    def _time(self, arguments: Arguments) -> tuple[dict[int, rounds.Samples], str]:
        timing, cold = self._timing, self._spec.settings["cache"] == "cold"

        def turn(index: int) -> tuple[float, float] | None:
            with self._step(Step.IMPL, index):
                subject = self._trials[index].subject
                times = self._clock.sample(subject, timing, cold)
                if subject.reset:
                    subject.reset()
                return times
            return None

        self._settings.apply()  # again, since a first call may have imported Numba
        for index, trial in self._each():
            with self._step(Step.IMPL, index, SLOW_STEP):
                begun = time.perf_counter()
                trial.peak_bytes = self._clock.peak_bytes(trial.subject.work)
                self._clock.synchronize()
                trial.subject.call_s = time.perf_counter() - begun  # until a warm-up knows better
                rounds.warm_up(trial.subject, self._clock, timing)
                self._clock.prepare(trial.subject, timing)
            arguments.restore(trial.impl.inplace)
        samples, load = {index: rounds.Samples() for index in self._trials}, LoadMeter()
        gc.disable()
        try:
            stopped = rounds.take_turns(samples, turn, timing)
        finally:
            gc.enable()
        self._notes += self._clock.warnings() + load.warnings()
        return samples, stopped

    def _profiled(self, finished: Finished, traces: Path) -> Finished:
        """A profile that fails costs a note, and no time."""
        timed = []
        for one in finished.timed:
            trial, profile, notes = self._trials[one.index], None, one.notes
            trace = traces / profiling.trace_name(self._spec, trial.impl)
            with self._step(Step.IMPL, one.index, SLOW_STEP):
                try:
                    profile = profiling.run(trial.subject, self._clock, trace)
                except Exception as error:
                    notes = [*notes, f"it could not be profiled: {describe(error)}"]
            if one.index in self._trials:
                timed.append(dataclasses.replace(one, profile=profile, notes=notes))
        # The hooks of a GPU's profiler stay in the process, and slow every later launch.
        return dataclasses.replace(finished, timed=timed, broken=self._clock.device.type == "cuda")

    def _ceilings(self, timed: list[Timed]) -> dict[str, float]:
        self._watcher.begin(Step.HARNESS, 0, HARNESS_S, 0)
        dtype = self._case.dtype if any(one.flops for one in timed) else None
        with contextlib.suppress(torch.OutOfMemoryError):  # the rows are still worth having
            return roofline.ceilings(self._clock, self._case.threads, dtype) if timed else {}
        return {}

    def _ask(self, function: str | float, impl: Impl) -> Any:
        """Calls one of the op's functions of the case. A number stands for itself."""
        if not isinstance(function, str):
            return function
        return calls.find(function)(dataclasses.replace(self._case, params=self._case.fill(impl.call.params)))

    def _each(self) -> Iterator[tuple[int, _Trial]]:
        return ((index, trial) for index, trial in list(self._trials.items()) if index in self._trials)

    @contextlib.contextmanager
    def _step(self, step: Step, index: int = 0, patience: float = 1, when: str = "") -> Iterator[None]:
        """Tells the parent what is running, and turns whatever it raises into the rows that it costs."""
        allowed_s = self._timing.timeout_s * patience
        self._watcher.begin(
            step,
            index,
            allowed_s if step > Step.INPUTS else max(HARNESS_S, allowed_s),
            self._timing.compile_s,
        )
        self._run_edited_code_for(index if step == Step.IMPL else None)
        try:
            with self._clock.marked(
                self._spec.impls[index].label if step == Step.IMPL else step.name.lower()
            ):
                yield
        except _DeviceLost:
            raise
        except BaseException as error:
            status, reason = _diagnose(error)
            if status != "wrong":
                traceback.print_exc()
            self._fail(blame.failures(self._spec, self._trials, step, Failure(index, status, when + reason)))
            try:
                self._clock.synchronize()
            except Exception:
                raise _DeviceLost from None
        finally:
            self._watcher.begin(Step.HARNESS, 0, HARNESS_S, 0)
            self._settings.restore()

    def _run_edited_code_for(self, index: int | None) -> None:
        """Inputs, references and checks keep the generated code, so that an edit is never its own judge."""
        if self._editor is None:
            return
        if index is None:
            self._editor.on_launch = None
            return
        replaced = self._trials[index].replaced

        def on_launch(file: str) -> None:
            if file not in replaced:
                replaced.add(file)
                self._send(Replaced(index, file))

        self._editor.on_launch = on_launch

    def _fail(self, failures: list[Failure]) -> None:
        for failure in failures:
            del self._trials[failure.index]
            self._send(failure)


def _diagnose(error: BaseException) -> tuple[str, str]:
    if isinstance(error, Mismatch):
        return "wrong", str(error)
    if isinstance(error, SystemExit):
        return "error", f"it called sys.exit({error.code!r})"
    told = describe(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        sign in told for sign in ("can't allocate memory", "out of memory", "bad_alloc")
    ):
        return "oom", told
    return "error", told
