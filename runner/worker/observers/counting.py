"""Counts each impl's bytes, FLOPs, own figures and peak memory."""

import json
from typing import Any

from runner.core.outcome import StepKind
from runner.worker.arguments import tensor_bytes
from runner.worker.measurement import Measurement, Observer, Trial


class Counting(Observer):
    def on_right_result(self, m: Measurement, trial: Trial, result: Any) -> None:
        impl, timed = trial.impl, trial.timed
        if timed.bytes is not None:
            return
        moved = m.arguments.values, m.captured.tensors(impl.call), result
        timed.bytes = float(tensor_bytes(moved) if impl.bytes is None else m.ask(impl.bytes, impl))
        timed.flops = None if impl.flops is None else float(m.ask(impl.flops, impl))
        if impl.metrics:  # the parent has neither torch nor NumPy
            timed.metrics = json.loads(json.dumps(dict(m.ask(impl.metrics, impl)), default=float))

    def on_finish(self, m: Measurement) -> None:
        for trial in m.each():
            with m.step(StepKind.IMPL, trial.index, slow=True):
                trial.timed.peak_bytes = m.device.peak_bytes(trial.bound.work)
                m.device.synchronize()
                trial.bound.reset()
