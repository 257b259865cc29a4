"""Loads and launches CUDA kernels on torch's current stream.

Numba's dispatcher costs tens of microseconds a launch. Here a launch is one `pack_into` and one driver call,
which is also safe under graph capture.
"""

import ctypes
import functools
import itertools
import json
import struct
import threading
from collections.abc import Callable
from importlib import metadata
from typing import ClassVar

import torch

from ops.backend.codegen import cuda_compile
from ops.backend.layout import Definition, field_codes
from ops.backend.runtime import driver, torch_private
from ops.backend.runtime.cache import Entry, kernel_name

OLDEST_CAPABILITY = (8, 0)

# CUlaunchConfig: grid and block (three each) and shared bytes; then the stream; then the attributes.
_GEOMETRY, _ATTRIBUTES = struct.Struct("7I4x"), struct.Struct("NI4x")
_LAUNCH_CONFIG = f"{_GEOMETRY.size}sN{_ATTRIBUTES.size}s"
# The CUlaunchAttribute that turns programmatic stream serialization on.
_MAY_START_EARLY = (ctypes.c_uint64 * 9)(6, 1)
_TENSOR_MAP = f"{driver.TENSOR_MAP_BYTES}s"
# The keys of a launch's `extra` list, by which all arguments go as one block.
_BLOCK_ADDRESS, _BLOCK_SIZE = 1, 2

# Given a kernel, its code and a device, as it is loaded. It returns what stands for the driver's launch.
LoadHook = Callable[["Kernel", cuda_compile.Code, int], Callable[..., int]]


class Kernel:
    """One specialisation, launched as `kernel.on(device_index, blocks)(*fields)`."""

    _load_hook: ClassVar[LoadHook | None] = None

    @staticmethod
    def intercept_loads(hook: LoadHook) -> None:
        """Holds for the whole process, since any thread may load a kernel: autograd's do."""
        Kernel._load_hook = hook

    def __init__(
        self, builder: Callable[..., Definition], choices: tuple[object, ...], threads: int, resident: int
    ) -> None:
        self.name = kernel_name(builder, choices)
        self._builder, self._choices = builder, choices
        self._threads, self._resident = threads, resident
        self._definition = builder(*choices)
        self._codes = [*field_codes(self._definition.records), *[_TENSOR_MAP] * self._definition.tensor_maps]
        self._block = _ArgumentBlock(self._codes)
        self._loaded: dict[int, tuple[ctypes.c_void_p, Callable[..., int]]] = {}

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def pool_bytes(self) -> int:
        return self._definition.pool_bytes

    @property
    def identity(self) -> tuple[object, ...]:
        """What tells this kernel from another of the same name."""
        return self._choices, self._threads, self._resident

    @property
    def fields(self) -> list[str]:
        """The name and type of each parameter."""
        records = self._definition.records
        named = [f"{name} ({kind})" for one in records for name, kind in zip(one.fields, one, strict=True)]
        return named + ["(a tensor map)"] * self._definition.tensor_maps

    def compile(self, capability: tuple[int, int]) -> cuda_compile.Code:
        bounds = (self._threads, self._resident)
        return cuda_compile.compile_kernel(self._definition, self.name, capability, bounds)

    def code(self, capability: tuple[int, int]) -> cuda_compile.Code:
        """`compile`, through the cache on disk."""
        target = capability, self._threads, self._resident, metadata.version("numba-cuda")
        entry = Entry(self._builder, self._choices, target)
        if (stored := entry.read()) is not None:
            texts, _, cubin = stored.partition(b"\n")
            ptx, resources = json.loads(texts)
            return cuda_compile.Code(ptx, cubin, resources)
        code = self.compile(capability)
        entry.write(json.dumps([code.ptx, code.resources]).encode() + b"\n" + code.cubin)
        return code

    def cubin(self, capability: tuple[int, int]) -> bytes:
        return self.code(capability).cubin

    def on(self, device: int, blocks: int, *last_fields: float | bytes) -> Callable[..., None]:
        """Returns a function that launches the kernel, given the fields that come before `last_fields`."""
        function, start = self._loaded.get(device) or self._load(device)
        split = len(self._codes) - len(last_fields)
        geometry = _GEOMETRY.pack(blocks, 1, 1, self._threads, 1, 1, self.pool_bytes)
        attributes = _ATTRIBUTES.pack(ctypes.addressof(_MAY_START_EARLY), self._definition.starts_early)
        last = struct.pack("".join(self._codes[split:]), *last_fields)
        pack_into = _packer(f"{_LAUNCH_CONFIG}{''.join(self._codes[:split])}{len(last)}s")
        block = self._block
        current_device, current_stream = torch_private.current_gpu, torch_private.current_stream

        def launch(*fields: float | bytes) -> None:
            if device != current_device():
                with torch.cuda.device(device):
                    driver.bind_context(device)
                    return launch(*fields)
            memory, config, each, extra = block.parts
            pack_into(memory, 0, geometry, current_stream(device), attributes, *fields, last)
            if status := start(config, function, each, extra):
                if status == driver.INVALID_CONTEXT:  # a thread that has yet to call CUDA's runtime has none
                    driver.bind_context(device)
                    status = start(config, function, each, extra)
                driver.check(status, f"launching {self.name}")
            return None

        return launch

    def _load(self, device: int) -> tuple[ctypes.c_void_p, Callable[..., int]]:
        capability = torch.cuda.get_device_capability(device)
        if capability < OLDEST_CAPABILITY:
            raise RuntimeError(
                "opsweep's CUDA kernels need compute capability {}.{} or later, and cuda:{} has {}.{}".format(
                    *OLDEST_CAPABILITY, device, *capability
                )
            )
        code = self.code(capability)
        start = Kernel._load_hook(self, code, device) if Kernel._load_hook else driver.launch()
        self._loaded[device] = driver.load(code.cubin, self.name, device, self.pool_bytes), start
        return self._loaded[device]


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


@functools.cache
def _packer(codes: str) -> Callable[..., None]:
    return struct.Struct(codes).pack_into


class _ArgumentBlock(threading.local):
    """A launch's configuration and arguments, and the pointers that the driver takes. One for each thread."""

    def __init__(self, codes: list[str]) -> None:
        header, sizes = struct.calcsize(_LAUNCH_CONFIG), list(map(struct.calcsize, codes))
        memory = (ctypes.c_uint64 * ((header + sum(sizes)) // 8))()
        first, self._size = ctypes.addressof(memory) + header, ctypes.c_size_t(sum(sizes))
        each = extra = None
        if _TENSOR_MAP in codes:  # where the driver puts one is its own affair, so they cannot go as a block
            each = (ctypes.c_void_p * len(sizes))(*itertools.accumulate(sizes[:-1], initial=first))
        else:
            extra = ctypes.byref(
                (ctypes.c_void_p * 5)(_BLOCK_ADDRESS, first, _BLOCK_SIZE, ctypes.addressof(self._size))
            )
        self.parts = memory, ctypes.byref(memory), each, extra
