"""What only a worker process does around a case: keeps deadlines for its parent, and cleans up."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

import torch

from runner.core.case import Timing
from runner.core.outcome import StepKind
from runner.system import allocator
from runner.system.deadline import SharedDeadline
from runner.worker import torch_private
from runner.worker.measurement import Measurement, Observer, Step
from runner.worker.service import Worker

TICK_S = 0.2
# A slow step may take this many times `timing.timeout_s`.
SLOW_STEP = 3
HARNESS_S = 300.0
# Code that is on the stack only while something is being compiled or imported.
_COMPILERS = (
    "importlib._bootstrap",
    "numba/core/compiler",
    "numba/cuda/compiler",
    "numba/cuda/cudadrv/nvvm",
    "runner/worker/impls/sources/builds",
    "torch/_dynamo/convert_frame",
    "torch/_inductor/async_compile",
    "torch/_inductor/compile_fx",
    "torch/utils/cpp_extension",
    "triton/compiler/",
    "triton/runtime/build",
    "triton/testing",
)


class Watchdog:
    """Announces each step, and stops the step's clock while a known compiler is at work."""

    def __init__(self, deadline: SharedDeadline) -> None:
        self._deadline, self._parent = deadline, os.getppid()
        self._compile_left_s = 0.0
        threading.Thread(target=self._watch, name="opsweep-watchdog", daemon=True).start()

    def begin(self, step: StepKind, index: int, allowed_s: float, compile_s: float) -> None:
        self._compile_left_s = compile_s
        self._deadline.begin(step, index, allowed_s)

    def _watch(self) -> None:
        while os.getppid() == self._parent:
            before = time.monotonic()
            time.sleep(TICK_S)
            if self._compile_left_s > 0 and _is_compiling():
                elapsed = time.monotonic() - before
                self._compile_left_s -= elapsed
                self._deadline.extend(elapsed)
        os.killpg(0, signal.SIGKILL)


class OwnProcess(Observer):
    def __init__(self, worker: Worker, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._m: Measurement | None = None

    @contextlib.contextmanager
    def around_case(self, m: Measurement) -> Iterator[None]:
        self._m = m
        yield
        self._m = None
        if torch_private.has_compiled():  # or it goes dynamic at the second shape, and eager at the ninth
            torch.compiler.reset()
        allocator.release()

    def begin_step(self, step: Step) -> None:
        timing = self._m.case.timing if self._m else Timing()
        allowed_s = timing.timeout_s * (SLOW_STEP if step.slow else 1)
        if step.kind not in (StepKind.IMPL, StepKind.REFERENCE, StepKind.PROBE):
            allowed_s = max(allowed_s, HARNESS_S)
        self._watchdog.begin(step.kind, step.index, allowed_s, timing.compile_s)

    def end_step(self, step: Step) -> None:
        self._watchdog.begin(StepKind.HARNESS, 0, HARNESS_S, 0)


def _is_compiling() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        if any(compiler in frame.f_code.co_filename for compiler in _COMPILERS):
            return True
        frame = frame.f_back
    return False
