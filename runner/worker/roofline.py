"""A device's ceilings, measured once for each machine and kept on disk."""

import contextlib
import functools
import hashlib
import json
import math
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from runner.cache import cache_folder
from runner.config.schema import Timing
from runner.worker.calls import Work
from runner.worker.clock import Clock, Subject
from runner.worker.load import LoadMeter

# A matrix product must last this long to show the device's rate.
LONG_ENOUGH_S = 0.01
LARGEST_SIDE = 8192
# How long a figure is kept that was measured while other processes were busy.
BUSY_FIGURE_S = 300
_TIMING = Timing(iters=1)


def ceilings(clock: Clock, threads: int, matrix_dtype: torch.dtype | None) -> dict[str, float]:
    """Copy bandwidth, the time that the clock gives to next to no work, and any matrix rate if asked for."""
    machine = (
        platform.node(),
        clock.hardware(),
        threads if clock.device.type == "cpu" else 0,
        torch.__version__,
    )
    found = {
        "copy_gb_per_s": _kept(clock, machine, "copy", lambda: _copy_rate(clock) / 1e9),
        "floor_us": _kept(clock, machine, "floor", lambda: _floor(clock) * 1e6),
        "cache_bytes": clock.cache_bytes,
    }
    if matrix_dtype:
        # A CPU without 16-bit arithmetic does such work fastest in float32.
        dtypes = {matrix_dtype, torch.promote_types(matrix_dtype, torch.float32)}
        rates = [
            _kept(clock, machine, str(dtype), functools.partial(_matrix_rate, clock, dtype))
            for dtype in dtypes
        ]
        if any(rates):
            found["tflop_per_s"] = max(rates) / 1e12
    return found


_known: dict[str, float] = {}


def _kept(clock: Clock, machine: object, name: str, measure: Callable[[], float]) -> float:
    key = hashlib.sha256(repr((machine, name)).encode()).hexdigest()[:20]
    if key not in _known:
        path = cache_folder() / "ceilings" / key
        if (stored := _read(path, name)) is not None:
            _known[key] = stored
            return stored
        load = LoadMeter()
        _known[key] = measure()
        if not clock.is_shared():  # a figure that another process spoilt must not outlive this run
            expiry = {"expires": time.time() + BUSY_FIGURE_S} if load.was_busy() else {}
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps({"machine": machine, name: _known[key], **expiry}))
    return _known[key]


def _read(path: Path, name: str) -> float | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        stored = json.loads(path.read_text())
        if time.time() < stored.get("expires", math.inf):
            return float(stored[name])
    return None


def _times(clock: Clock, work: Work, count: int, cold: bool = False) -> list[float]:
    subject = Subject(work, None)
    clock.back_to_back(subject, 1)
    subject.call_s = clock.back_to_back(subject, 1)
    clock.prepare(subject, _TIMING)
    return [clock.sample(subject, _TIMING, cold)[0] for _ in range(count)]


def _copy_rate(clock: Clock) -> float:
    copy, moved = clock.large_copy()
    return moved / min(_times(clock, copy, 4))


def _floor(clock: Clock) -> float:
    return statistics.median(_times(clock, clock.least_work(), 30, cold=clock.device.type != "cpu"))


def _matrix_rate(clock: Clock, dtype: torch.dtype) -> float:
    side, best = 128, 0.0
    while product := clock.matrix_product(side, dtype):
        seconds = min(_times(clock, product, 2))
        best = max(best, 2 * side**3 / seconds)
        if seconds > LONG_ENOUGH_S or side == LARGEST_SIDE:
            break
        side *= 2
    return best
