"""A device's ceilings, measured once for each machine and kept on disk."""

import contextlib
import hashlib
import json
import math
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from runner.core.case import Timing
from runner.system.cache import cache_folder
from runner.system.load import LoadMeter
from runner.worker.impls.binding import Work
from runner.worker.timers.base import TimedCall, Timer

# A matrix product must last this long to show the device's rate.
LONG_ENOUGH_S = 0.01
LARGEST_SIDE = 8192
# How long a figure is kept that was measured while other processes were busy.
BUSY_FIGURE_S = 300
_TIMING = Timing(iters=1)


class Ceilings:
    def __init__(self, stores: bool) -> None:
        """Unless it `stores` them, figures that the disk lacks are kept in memory alone."""
        self._stores = stores
        self._known: dict[tuple[object, str], float] = {}

    def of(self, timer: Timer, threads: int, dtypes: dict[str, torch.dtype]) -> dict[str, float]:
        """Copy bandwidth, the time that the timer gives to next to no work, and matrix rates in `dtypes`."""
        device = timer.device
        used = 0 if device.is_gpu else threads
        machine = platform.node(), device.hardware, used, device.cache_bytes, timer.clock, torch.__version__

        def figure(name: str, measure: Callable[..., float], *args: object) -> float:
            if (machine, name) not in self._known:
                self._known[machine, name] = self._find(timer, machine, name, lambda: measure(timer, *args))
            return self._known[machine, name]

        found = {"copy_gb_per_s": figure("copy", _copy_gb_per_s), "floor_us": figure("floor", _floor_us)}
        for name, dtype in dtypes.items():
            # A CPU without 16-bit arithmetic does such work fastest in float32.
            kinds = {dtype, torch.promote_types(dtype, torch.float32)}
            if rate := max(figure(str(kind), _matrix_rate, kind) for kind in kinds):
                found[f"{name}_tflop_per_s"] = rate / 1e12
        return found | {"cache_bytes": device.cache_bytes}

    def _find(self, timer: Timer, machine: object, name: str, measure: Callable[[], float]) -> float:
        path = cache_folder() / "ceilings" / hashlib.sha256(repr((machine, name)).encode()).hexdigest()[:20]
        if (stored := _read(path, name)) is not None:
            return stored
        load, figure = LoadMeter(), measure()
        if self._stores and not timer.device.is_shared():  # what another process spoilt must not last
            expiry = {"expires": time.time() + BUSY_FIGURE_S} if load.was_busy() else {}
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps({"machine": machine, name: figure, **expiry}))
        return figure


def _read(path: Path, name: str) -> float | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        stored = json.loads(path.read_text())
        if time.time() < stored.get("expires", math.inf):
            return float(stored[name])
    return None


def _times(timer: Timer, work: Work, count: int, cold: bool = False) -> list[float]:
    call = TimedCall(work)
    timer.back_to_back(call, 1)
    call.call_s = timer.back_to_back(call, 1).seconds
    timer.prepare(call)
    return [timer.work_time(call, _TIMING, cold).seconds for _ in range(count)]


def _copy_gb_per_s(timer: Timer) -> float:
    copy, moved = timer.device.workloads.large_copy()
    return moved / min(_times(timer, copy, 4)) / 1e9


def _floor_us(timer: Timer) -> float:
    return (
        statistics.median(_times(timer, timer.device.workloads.least_work(), 30, cold=timer.device.is_gpu))
        * 1e6
    )


def _matrix_rate(timer: Timer, dtype: torch.dtype) -> float:
    side, best = 128, 0.0
    while product := timer.device.workloads.matrix_product(side, dtype):
        seconds = min(_times(timer, product, 2))
        best = max(best, 2 * side**3 / seconds)
        if seconds > LONG_ENOUGH_S or side == LARGEST_SIDE:
            break
        side *= 2
    return best
