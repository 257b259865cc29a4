"""The work that the ops of this folder time."""

import functools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ops import calibration
from runner.core.case import Timing
from runner.worker.devices.cuda import CudaDevice
from runner.worker.timers.base import TimedCall
from runner.worker.timers.cuda_events import CudaEventTimer

Work = Callable[[], torch.Tensor]
SLOWDOWN = 0.25
# The GPU's spin is in cycles. Its true length comes from the profiler.
CYCLES_PER_US = 2000
_chance = random.SystemRandom()
_KERNELS: dict[str, Callable[..., Any]] = {
    "plain": calibration.histogram_binning_calibration,
    "by_feature": calibration.histogram_binning_calibration_by_feature,
    "generic": calibration.generic_histogram_binning_calibration_by_feature,
}


def with_spare(case: Any) -> tuple[torch.Tensor]:
    return (torch.randn(2 * case.shape.n, dtype=case.dtype, device=case.device),)


def sine(case: Any, x: torch.Tensor, extra: float = 0.0) -> Work:
    """Both impls write to one buffer, so that they differ in nothing but the amount of work."""
    count = round(case.shape.n * (1 + extra)) // 64 * 64 + 64
    out = _buffer(len(x), x.dtype, x.device)
    source, target, result = x[:count], out[:count], out[: case.shape.n]

    def work() -> torch.Tensor:
        torch.sin(source, out=target)
        return result

    return work


@functools.lru_cache(maxsize=2)
def _buffer(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device=device)


def spin(case: Any, x: torch.Tensor) -> Work:
    seconds, cycles = case.shape.us / 1e6, case.shape.us * CYCLES_PER_US

    def on_cpu() -> torch.Tensor:
        _spin_until(time.perf_counter() + seconds)
        return x

    def on_gpu() -> torch.Tensor:
        torch.cuda._sleep(cycles)
        return x

    return on_gpu if x.is_cuda else on_cpu


def sometimes(x: torch.Tensor, writes: bool) -> torch.Tensor:
    """One call in 20 leaves an element wrong, or as it found it."""
    if _chance.random() >= 1 / 20:
        return -x
    out = torch.empty_like(x)
    torch.neg(x[1:], out=out[1:])
    out[: int(writes)] = 1e3
    return out


def kernel(case: Any, x: torch.Tensor) -> Work:
    kinds = {"add": lambda: x + x, "softmax": lambda: x.softmax(1), "matmul": lambda: x @ x}
    return kinds[case.shape.kind]


def slower(case: Any, logit: torch.Tensor, *rest: Any) -> Callable[[], Any]:
    """The calibration kernel of the case's variant, made to take a quarter longer."""
    work = functools.partial(_KERNELS[case.variant], logit, *rest)

    def on_cpu() -> Any:
        start = time.perf_counter()
        result = work()
        _spin_until(start + (time.perf_counter() - start) * (1 + SLOWDOWN))
        return result

    if not logit.is_cuda:
        return on_cpu
    alone_s = _between_events(work, case.device)
    extra_s = SLOWDOWN * (alone_s - _between_events(lambda: None, case.device))

    def followed_by(cycles: int) -> Callable[[], Any]:
        def on_gpu() -> Any:
            result = work()
            torch.cuda._sleep(cycles)
            return result

        return on_gpu

    # A second kernel costs a little more than its spin.
    cycles = int(extra_s * 1e6 * CYCLES_PER_US)
    excess_s = _between_events(followed_by(cycles), case.device) - alone_s - extra_s
    return followed_by(max(0, cycles - int(excess_s * 1e6 * CYCLES_PER_US)))


def _between_events(work: Callable[[], Any], device: torch.device) -> float:
    timer, call, timing = CudaEventTimer(CudaDevice(str(device))), TimedCall(work), Timing(sample_s=0.001)
    timer.device.flush_cache()
    timer.back_to_back(call, 1)
    call.call_s = min(timer.back_to_back(call, 5).seconds for _ in range(3))
    timer.prepare(call)
    return timer.work_time(call, timing, cold=True).seconds


def _spin_until(end: float) -> None:
    while time.perf_counter() < end:
        pass


def profiled_us(work: Work, calls: int = 15) -> float:
    """The median time of the work's kernels on a rested GPU, each call with a cold L2."""
    flush = torch.empty(2 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.int8, device="cuda")
    work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            flush.fill_(1)
            work()
            torch.cuda.synchronize()
    totals: list[float] = []
    for event in sorted(profile.events() or [], key=lambda event: event.time_range.start):
        if "FillFunctor" in event.name:
            totals.append(0.0)
        elif totals and event.device_type.name == "CUDA":
            totals[-1] += event.device_time
    return statistics.median(totals)
