"""Device time on an OpenCL queue, between events, without the host's launch cost."""

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from runner.config.schema import Timing
from runner.errors import UsageError
from runner.worker import allocator, checking
from runner.worker.calls import Work
from runner.worker.clock import PROBES, HeldClock, Probe, Subject, calls_in

try:
    import pyopencl as cl
    from pyopencl.array import Array
except ModuleNotFoundError:
    raise UsageError("pyopencl is not installed: pip install pyopencl (opsweep's `opencl` extra)") from None

CALIBRATION_SPINS = 1 << 20
# Drivers of GPUs report a cache far smaller than their last level.
LEAST_BEYOND_CACHE_BYTES = 1 << 28
COPIED_AT_ONCE = 16  # a uint4

_SOURCE = """
__kernel void spin(__global uint *state, ulong turns) {
    uint value = *state;
    for (ulong turn = 0; turn < turns; ++turn) value = value * value + 1;
    *state = value;
}

__kernel void copy(__global const uint4 *source, __global uint4 *target) {
    target[get_global_id(0)] = source[get_global_id(0)];
}
"""


class OpenClClock(HeldClock):
    """A case's tensors stay on the host. An impl's `setup` uploads them, and its calls return `Array`s."""

    least_hold_s, probe_hold_s, hold_margin = 200e-6, 5e-3, 2

    def __init__(self, name: str) -> None:
        kind, _, number = name.partition(":")
        index, found = int(number or 0), _devices()
        if not found:
            raise UsageError(
                "no OpenCL device was found: install your GPU's OpenCL driver, "
                "or PoCL for the CPU (apt install pocl-opencl-icd)"
            )
        if index >= len(found):
            named = (f"{kind}:{place} is {one.name.strip()}" for place, one in enumerate(found))
            raise UsageError(f"there is no such device; {', '.join(named)}")
        self._chosen = found[index]
        try:
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self.queue = cl.CommandQueue(cl.Context([self._chosen]), properties=profiling)
        except cl.Error as error:
            raise UsageError(f"{self.hardware()} cannot be opened: {error}") from None
        self.device = torch.device("cpu")
        self.cache_bytes = self._chosen.global_mem_cache_size

    def hardware(self) -> str:
        return f"{self._chosen.name.strip()} ({self._chosen.platform.name.strip()})"

    def synchronize(self) -> None:
        self.queue.finish()

    def admit(self, work: Work) -> None:
        result = work()
        leaves = pytree.tree_leaves(result)
        if not _arrays(result) or any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves):
            raise TypeError("on OpenCL an impl must return pyopencl Arrays, and no tensor or NumPy array")
        if any(array.queue not in (None, self.queue) for array in _arrays(result)):
            raise ValueError("its result is on a queue of its own, and only case.queue is timed")
        # OpenCL's free memory cannot be poisoned, and a new buffer may happen to hold the right answer.
        self.spoil(result)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        with allocator.poisoned():  # where a driver for the CPU gets its buffers
            yield
            self.synchronize()

    def fetch(self, result: Any, dtype: torch.dtype) -> Any:
        def download(array: Array) -> torch.Tensor:
            tensor = torch.from_numpy(array.get(self.queue))
            # NumPy has no bfloat16.
            return tensor.view(dtype) if (tensor.dtype, dtype) == (torch.uint16, torch.bfloat16) else tensor

        return pytree.tree_map_only(Array, download, result)

    def spoil(self, result: Any) -> None:
        for array in _arrays(result):
            values = array.get(self.queue)
            checking.spoil(values.view(np.int16) if values.dtype == np.uint16 else values)
            array.set(values, self.queue)

    def prepare(self, subject: Subject, timing: Timing) -> None:
        self._find_hold(subject, self._host_time(subject))

    def sample(self, subject: Subject, timing: Timing, cold: bool) -> tuple[float, float]:
        samples = 1 if timing.iters else calls_in(timing.sample_s, subject.call_s + subject.hold_s)
        calls = 1 if timing.iters else calls_in(timing.sample_s, subject.call_s)
        times = [self._held_time(subject, cold) for _ in range(samples)]
        return statistics.median(times), self.back_to_back(subject, calls)

    def peak_bytes(self, work: Work) -> int | None:
        work()
        return None

    def end_case(self) -> None:
        vars(self).pop("_flush", None)

    def large_copy(self) -> tuple[Work, int]:
        source, target = self._beyond_the_cache(), self._beyond_the_cache()
        items = source.size // COPIED_AT_ONCE
        copy = functools.partial(cl.Kernel(self._program, "copy"), self.queue, (items,), None, source, target)
        return copy, 2 * source.size

    def least_work(self) -> Work:
        return functools.partial(self._spin, 0)

    def matrix_product(self, side: int, dtype: torch.dtype) -> Work | None:
        return None

    @functools.cached_property
    def _program(self) -> cl.Program:
        return cl.Program(self.queue.context, _SOURCE).build()

    @functools.cached_property
    def _spinner(self) -> tuple[cl.Kernel, cl.Buffer]:
        return cl.Kernel(self._program, "spin"), cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, 4)

    @functools.cached_property
    def _spins_per_s(self) -> float:
        events = [self._spin(CALIBRATION_SPINS) for _ in range(PROBES)]
        self.synchronize()
        return CALIBRATION_SPINS / float(min(one.profile.end - one.profile.start for one in events) / 1e9)

    @functools.cached_property
    def _flush(self) -> cl.Buffer:
        return self._beyond_the_cache()

    def _beyond_the_cache(self) -> cl.Buffer:
        wanted = max(2 * self.cache_bytes, LEAST_BEYOND_CACHE_BYTES)
        size = min(wanted, self._chosen.max_mem_alloc_size, self._chosen.global_mem_size // 8) >> 20 << 20
        buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
        self._overwrite(buffer)
        return buffer

    def _overwrite(self, buffer: cl.Buffer) -> None:
        cl.enqueue_fill_buffer(self.queue, buffer, np.ones(16, np.uint32), 0, buffer.size)

    def _spin(self, turns: int) -> cl.Event:
        kernel, state = self._spinner
        return kernel(self.queue, (1,), (1,), state, np.uint64(turns))

    def _host_time(self, subject: Subject) -> float:
        begun = time.perf_counter()
        subject.work()
        host_s = time.perf_counter() - begun
        self.synchronize()
        return host_s

    def _device_time(self, subject: Subject, cold: bool) -> Probe:
        """A spinning kernel holds the queue, where a user event would deadlock an impl that waits."""
        turns = int(subject.hold_s * self._spins_per_s)
        if cold:
            self._overwrite(self._flush)
        hold = self._spin(turns)
        begun = time.perf_counter()
        start = cl.enqueue_marker(self.queue)
        subject.work()
        end = cl.enqueue_marker(self.queue)
        self.queue.flush()
        hidden = hold.command_execution_status != cl.command_execution_status.COMPLETE
        host_s = time.perf_counter() - begun
        self.synchronize()
        return (end.profile.end - start.profile.end) / 1e9, host_s, hidden


def _devices() -> list[cl.Device]:
    """Those of every platform. The loader raises where there is no platform, and so may an empty one."""
    found = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    return found


def _arrays(result: Any) -> list[Array]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Array)]
