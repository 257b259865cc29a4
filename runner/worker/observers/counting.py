"""Counts each impl's bytes, FLOPs, own figures and peak memory."""

import json
from typing import Any

from runner.core.case import AUTO, Call, Function
from runner.core.outcome import StepKind
from runner.worker import operators
from runner.worker.arguments import tensor_bytes
from runner.worker.impls.binding import bind
from runner.worker.measurement import Measurement, Observer, Trial


class Counting(Observer):
    def __init__(self) -> None:
        self._costs: operators.Cost | None = None

    def on_right_result(self, m: Measurement, trial: Trial, result: Any) -> None:
        impl, timed = trial.impl, trial.timed
        if timed.bytes is not None:
            return
        moved = m.arguments.values, m.captured.tensors(impl.call), result

        def count(how: Function | float, name: str) -> float:
            return float(getattr(self._of_baseline(m), name) if how == AUTO else m.ask(how, impl))

        timed.bytes = float(tensor_bytes(moved)) if impl.bytes is None else count(impl.bytes, "bytes")
        timed.flops = None if impl.flops is None else count(impl.flops, "flops")
        if impl.metrics:  # the parent has neither torch nor NumPy
            timed.metrics = json.loads(json.dumps(dict(m.ask(impl.metrics, impl)), default=float))

    def _of_baseline(self, m: Measurement) -> operators.Cost:
        """What torch's operators do in one call of the baseline's reference."""
        if self._costs is None:
            call: Call = next(
                (one for one in m.case.impls if one.name == m.case.baseline), m.case.impls[0]
            ).reference
            self._costs = operators.cost_of(
                bind(call, m.op_case, m.arguments.originals(), m.backward_of(call))
            )
        return self._costs

    def on_finish(self, m: Measurement) -> None:
        for trial in m.each():
            with m.step(StepKind.IMPL, trial.index, slow=True):
                trial.timed.peak_bytes = m.device.peak_bytes(trial.bound.work)
                m.device.synchronize()
                trial.bound.reset()
