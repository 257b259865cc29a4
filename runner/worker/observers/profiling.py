"""One more call of an impl under torch's profiler: where its time goes, and a Chrome trace."""

import hashlib
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from runner.core.case import Case, Impl
from runner.core.errors import describe
from runner.core.outcome import StepKind
from runner.worker.devices.base import Device
from runner.worker.measurement import Measurement, Observer
from runner.worker.service import Worker
from runner.worker.timers.base import TimedCall

MOST_LISTED = 8
MOST_NAME_LETTERS = 500
# Numba's CPU kernels are here, since the profiler sees only torch's operators.
_OUTSIDE = "(outside torch's operators)"


class Profiling(Observer):
    """A profile that fails costs a note, and no time."""

    def __init__(self, worker: Worker, traces: Path | None) -> None:
        self._traces = traces

    def on_finish(self, m: Measurement) -> None:
        if not m.case.profile or m.case.repeat:
            return
        for trial in m.each():
            trace = self._traces and self._traces / _trace_name(m.case, trial.impl)
            with m.step(StepKind.IMPL, trial.index, slow=True):
                try:
                    trial.timed.profile = _profile(trial.bound, m.device, trace)
                except Exception as error:
                    trial.timed.notes.append(f"it could not be profiled: {describe(error)}")
        # The hooks of a GPU's profiler stay in the process, and slow every later launch.
        m.finished.spent = m.device.is_gpu


def _trace_name(case: Case, impl: Impl) -> str:
    words = (case.op, case.variant, case.dtype.name, case.device.name, impl.label)
    digest = hashlib.sha256(repr((words, case.shape, case.settings)).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', '-'.join(words))[:150]}-{digest}.json"


def _profile(call: TimedCall, device: Device, trace: Path | None) -> dict[str, Any]:
    """The row's `profile`: a GPU's kernels, or elsewhere torch's operators by their own time."""
    on_gpu = device.is_gpu
    call.reset()
    device.synchronize()
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        with record_function("the call"):
            begun = time.perf_counter()
            call.work()
            wall_us = (time.perf_counter() - begun) * 1e6
        device.synchronize()
    if trace:
        trace.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(trace))
        if not trace.is_file():  # the profiler only logs that
            raise OSError(f"cannot write {trace}")

    time_us, calls = dict[str, float](), Counter[str]()
    for event in profiler.events():
        if event.is_user_annotation or (on_gpu and event.device_type.name != "CUDA"):
            continue
        name = event.name[:MOST_NAME_LETTERS]
        spent_us = event.device_time_total if on_gpu else event.self_cpu_time_total
        time_us[name] = time_us.get(name, 0.0) + spent_us
        calls[name] += 1
    if not on_gpu:
        time_us[_OUTSIDE], calls[_OUTSIDE] = max(0.0, wall_us - sum(time_us.values())), 1
    longest = sorted(time_us, key=time_us.__getitem__, reverse=True)[:MOST_LISTED]
    return {
        "trace": f"{trace.parent.name}/{trace.name}" if trace else "",
        "of": "kernels" if on_gpu else "operators",
        "total_us": round(sum(time_us.values()), 3),
        "top": [{"name": name, "calls": calls[name], "us": round(time_us[name], 3)} for name in longest],
    }
