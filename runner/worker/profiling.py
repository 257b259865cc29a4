"""One more call of an impl under torch's profiler: where its time goes, and a Chrome trace."""

import hashlib
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from runner.spec import CaseSpec, Impl
from runner.worker.clock import Clock, Subject

MOST_LISTED = 8
MOST_NAME_LETTERS = 500
# Numba's CPU kernels are here, since the profiler sees only torch's operators.
_OUTSIDE = "(outside torch's operators)"


def trace_name(case: CaseSpec, impl: Impl) -> str:
    words = (case.op, case.variant, case.dtype.name, case.device.name, impl.label)
    digest = hashlib.sha256(repr((words, case.shape, case.settings)).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', '-'.join(words))[:150]}-{digest}.json"


def run(subject: Subject, clock: Clock, trace: Path) -> dict[str, Any]:
    """The row's `profile`: a GPU's kernels, or elsewhere torch's operators by their own time."""
    on_gpu = clock.device.type == "cuda"
    if subject.reset:
        subject.reset()
    clock.synchronize()
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        with record_function("the call"):
            begun = time.perf_counter()
            subject.work()
            wall_us = (time.perf_counter() - begun) * 1e6
        clock.synchronize()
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
        "trace": f"{trace.parent.name}/{trace.name}",
        "of": "kernels" if on_gpu else "operators",
        "total_us": round(sum(time_us.values()), 3),
        "top": [{"name": name, "calls": calls[name], "us": round(time_us[name], 3)} for name in longest],
    }
