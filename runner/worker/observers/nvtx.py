"""Names a GPU case and its steps for Nsight. See docs/profiling.md."""

import contextlib
from collections.abc import Iterator

import torch

from runner.core.case import Case
from runner.core.outcome import StepKind
from runner.worker.measurement import Measurement, Observer, Step

# The range around one warm call of each impl, by which Nsight Compute can select it.
ONCE = "once"
_NAMED = (StepKind.INPUTS, StepKind.REFERENCE, StepKind.IMPL)


class NvtxRanges(Observer):
    _case: Case | None = None  # if it is on a GPU

    @contextlib.contextmanager
    def around_case(self, m: Measurement) -> Iterator[None]:
        self._case = m.case if m.device.is_gpu else None
        with _range(m.case.label) if self._case else contextlib.nullcontext():
            yield

    def begin_step(self, step: Step) -> None:
        if self._case and step.kind in _NAMED:
            name = (
                self._case.impls[step.index].label if step.kind == StepKind.IMPL else step.kind.name.lower()
            )
            self._open = torch.cuda.nvtx.range_start(name)

    def end_step(self, step: Step) -> None:
        if self._case and step.kind in _NAMED:
            torch.cuda.nvtx.range_end(self._open)

    def on_finish(self, m: Measurement) -> None:
        for trial in m.each() if self._case else ():
            with m.step(StepKind.IMPL, trial.index, slow=True):
                with _range(ONCE):
                    trial.bound.work()
                m.device.synchronize()
                trial.bound.reset()


@contextlib.contextmanager
def _range(name: str) -> Iterator[None]:
    # A pushed range belongs to one thread, and autograd launches from another.
    mark = torch.cuda.nvtx.range_start(name)
    try:
        yield
    finally:
        torch.cuda.nvtx.range_end(mark)
