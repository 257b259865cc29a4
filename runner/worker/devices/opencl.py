"""An OpenCL device, with the queue that its impls use."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from runner.core.errors import UsageError
from runner.system import allocator
from runner.worker import torch_private
from runner.worker.devices.base import Device, Workloads
from runner.worker.devices.cpu import CpuDevice
from runner.worker.impls.binding import Work

try:
    import pyopencl as cl
    from pyopencl.array import Array
except ModuleNotFoundError:
    raise UsageError("pyopencl is not installed: pip install pyopencl (opsweep's `opencl` extra)") from None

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


class OpenClDevice(Device):
    """A case's tensors stay on the host. An impl's `setup` uploads them, and its calls return `Array`s."""

    most_learnt = CpuDevice.most_learnt  # it may be a CPU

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
        self.hardware = f"{self._chosen.name.strip()} ({self._chosen.platform.name.strip()})"
        try:
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self.queue = cl.CommandQueue(cl.Context([self._chosen]), properties=profiling)
        except cl.Error as error:
            raise UsageError(f"{self.hardware} cannot be opened: {error}") from None
        self.torch_device = torch.device("cpu")
        self.cache_bytes = self._chosen.global_mem_cache_size
        self.workloads = _OpenClWorkloads(self)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        yield
        vars(self).pop("_flushed", None)

    def synchronize(self) -> None:
        self.queue.finish()

    def flush_cache(self) -> None:
        self._overwrite(self._flushed)

    @contextlib.contextmanager
    def poisoned_memory(self) -> Iterator[None]:
        with allocator.poisoned():  # where a driver for the CPU gets its buffers
            yield
            self.synchronize()

    def fetch(self, result: Any, dtype: torch.dtype) -> Any:
        def download(array: Array) -> torch.Tensor:
            tensor = torch.from_numpy(array.get(self.queue))
            # NumPy has no bfloat16.
            return tensor.view(dtype) if (tensor.dtype, dtype) == (torch.uint16, torch.bfloat16) else tensor

        return torch_private.tree_map_only(Array, download, result)

    def poison_output(self, result: Any) -> None:
        for array in arrays_in(result):
            values = array.get(self.queue)
            super().poison_output(values.view(np.int16) if values.dtype == np.uint16 else values)
            array.set(values, self.queue)

    def spin(self, turns: int) -> cl.Event:
        kernel, state = self._spinner
        return kernel(self.queue, (1,), (1,), state, np.uint64(turns))

    def beyond_the_cache(self) -> cl.Buffer:
        wanted = max(2 * self.cache_bytes, LEAST_BEYOND_CACHE_BYTES)
        size = min(wanted, self._chosen.max_mem_alloc_size, self._chosen.global_mem_size // 8) >> 20 << 20
        buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
        self._overwrite(buffer)
        return buffer

    @functools.cached_property
    def program(self) -> cl.Program:
        return cl.Program(self.queue.context, _SOURCE).build()

    @functools.cached_property
    def _spinner(self) -> tuple[cl.Kernel, cl.Buffer]:
        return cl.Kernel(self.program, "spin"), cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, 4)

    @functools.cached_property
    def _flushed(self) -> cl.Buffer:
        return self.beyond_the_cache()

    def _overwrite(self, buffer: cl.Buffer) -> None:
        cl.enqueue_fill_buffer(self.queue, buffer, np.ones(16, np.uint32), 0, buffer.size)


class _OpenClWorkloads(Workloads):
    def __init__(self, device: OpenClDevice) -> None:
        self._owner = device

    def large_copy(self) -> tuple[Work, int]:
        source, target = self._owner.beyond_the_cache(), self._owner.beyond_the_cache()
        kernel, items = cl.Kernel(self._owner.program, "copy"), source.size // COPIED_AT_ONCE
        return functools.partial(kernel, self._owner.queue, (items,), None, source, target), 2 * source.size

    def least_work(self) -> Work:
        return functools.partial(self._owner.spin, 0)

    def matrix_product(self, side: int, dtype: torch.dtype) -> Work | None:
        return None


def _devices() -> list[cl.Device]:
    """Those of every platform. The loader raises where there is no platform, and so may an empty one."""
    found = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    return found


def arrays_in(result: Any) -> list[Array]:
    return [leaf for leaf in torch_private.tree_leaves(result) if isinstance(leaf, Array)]
