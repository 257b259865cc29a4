"""Loads and launches CUDA kernels on torch's current stream.

Numba's dispatcher costs tens of microseconds a launch. Here a launch is one `pack_into` and one driver call,
which is also safe under graph capture.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
from cuda.bindings import driver

from ops.backend import cuda_compile
from ops.backend.cache import Entry, kernel_name
from ops.backend.layout import Definition, packing

OLDEST_CAPABILITY = (8, 0)

# CUlaunchConfig: grid and block (three each), shared bytes, padding, stream, attributes and their count.
_LAUNCH_CONFIG = "I" + "II" + "III" + "I" + "4x" + "Q" + "16x"
_INVALID_CONTEXT = 201


class Kernel:
    """One specialisation, called as `kernel(device_index, blocks, *fields)`."""

    def __init__(
        self, builder: Callable[..., Definition], choices: tuple[object, ...], threads: int, resident: int
    ) -> None:
        self.name = kernel_name(builder, choices)
        self._builder, self._choices = builder, choices
        self._threads, self._resident = threads, resident
        self._definition = builder(*choices)
        layout = packing(self._definition.records, _LAUNCH_CONFIG)
        self._pack_into = layout.pack_into
        self._block = _ArgumentBlock(layout.size)
        self._functions: dict[int, ctypes.c_void_p] = {}

    def compile(self, capability: tuple[int, int]) -> cuda_compile.Code:
        bounds = (self._threads, self._resident)
        return cuda_compile.compile_kernel(self._definition, self.name, capability, bounds)

    def cubin(self, capability: tuple[int, int]) -> bytes:
        entry = Entry(self._builder, self._choices, (capability, metadata.version("numba-cuda")))
        if (cubin := entry.read()) is None:
            cubin = self.compile(capability).cubin
            entry.write(cubin)
        return cubin

    def __call__(self, device: int, blocks: int, *fields: float) -> None:
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                _bind_context(device)
                return self(device, blocks, *fields)
        function = self._functions.get(device) or self._load(device)
        block, addresses = self._block.parts
        stream = torch._C._cuda_getCurrentRawStream(device)
        self._pack_into(block, 0, blocks, 1, 1, self._threads, 1, 1, 0, stream, *fields)
        status = self._launch(block, function, addresses, None)
        if status == _INVALID_CONTEXT:  # a thread that has yet to call CUDA's runtime has none
            _bind_context(device)
            status = self._launch(block, function, addresses, None)
        if status:
            _check((driver.CUresult(status),), f"launching {self.name}")
        return None

    def _load(self, device: int) -> ctypes.c_void_p:
        capability = torch.cuda.get_device_capability(device)
        if capability < OLDEST_CAPABILITY:
            raise RuntimeError(
                "opsweep's CUDA kernels need compute capability {}.{} or later, and cuda:{} has {}.{}".format(
                    *OLDEST_CAPABILITY, device, *capability
                )
            )
        _bind_context(device)
        module = _check(driver.cuModuleLoadData(self.cubin(capability)), f"loading {self.name}")
        function = _check(driver.cuModuleGetFunction(module, self.name.encode()), f"finding {self.name}")
        # cuda.bindings converts each of a launch's eleven arguments; ctypes passes these four as they are.
        self._launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
        self._functions[device] = ctypes.c_void_p(int(function))
        return self._functions[device]


def kernel(threads: int, resident: int = 1) -> Callable[[Callable[..., Definition]], Callable[..., Kernel]]:
    """Turns a builder into a function from its arguments to a `Kernel`, compiled at its first launch.

    Blocks have `threads` threads, and registers are rationed so that `resident` blocks fit a multiprocessor.
    """

    def decorate(builder: Callable[..., Definition]) -> Callable[..., Kernel]:
        specialise = functools.cache(lambda *choices: Kernel(builder, choices, threads, resident))
        return functools.update_wrapper(specialise, builder)

    return decorate


@functools.cache
def multiprocessors(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


class _ArgumentBlock(threading.local):
    """A launch's configuration and arguments, with the address of each argument. One for each thread."""

    def __init__(self, size: int) -> None:
        block = (ctypes.c_uint64 * (size // 8))()
        start = ctypes.addressof(block)
        slots = range(start + struct.calcsize("=" + _LAUNCH_CONFIG), start + size, 8)
        self.parts = block, (ctypes.c_void_p * len(slots))(*slots)


def _bind_context(device: int) -> None:
    _check(driver.cuCtxSetCurrent(_primary_context(device)), f"selecting cuda:{device}")


@functools.cache
def _primary_context(device: int) -> Any:
    return _check(driver.cuDevicePrimaryCtxRetain(device), f"opening cuda:{device}")


def _check(reply: tuple[Any, ...], doing: str) -> Any:
    if reply[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA error while {doing}: {reply[0].name}")
    return reply[-1]
