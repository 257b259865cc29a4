"""Compiles, caches and runs CPU kernels.

A kernel is a function `(arguments, part, parts)` that does its share of the work and is compiled as serial
code. One parallel loop, shared by all kernels, hands the parts to threads.
"""

import contextlib
import ctypes
import functools
import pickle
import struct
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ops.backend.codegen.floats import cpu_has
from ops.backend.layout import Definition, field_codes
from ops.backend.runtime.cache import Entry

_ENTRY_POINT = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


class Kernel:
    """One specialisation, called as `kernel(parts, *fields)` with the fields of its records in order."""

    def __init__(self, builder: Callable[..., Definition], choices: tuple[object, ...]) -> None:
        definition = builder(*choices)
        body, records = definition.body, definition.records
        entry = _entry(builder, choices)
        body.__qualname__ = entry.name
        # Only `unpack` calls it, and its wrappers and its helpers' would add a tenth to the compile time.
        wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        inner = numba.njit(error_model="numpy", forceinline=True, **wrappers)(body)

        def unpack(block: Any, part: int, parts: int) -> None:
            inner(*block[0], part, parts)

        # Code cached by different processes is linked by name, so no two specialisations may share one.
        unpack.__qualname__ = entry.name + "_entry"
        signature = (types.CPointer(types.Tuple(records)), types.int64, types.int64)
        self._compiled = _compile(entry, unpack, signature, no_cfunc_wrapper=False, no_cpython_wrapper=True)
        name = self._compiled.fndesc.llvm_cfunc_wrapper_name
        self._address = self._compiled.library.get_pointer_to_function(name)
        self._run = _ENTRY_POINT(self._address)
        self._codes = field_codes(records)
        self._pack = struct.Struct(self._codes).pack

    def on_one_thread(self, *last: float) -> Callable[..., None]:
        """A function of the other fields. These are packed only once, which a tiny call notices."""
        pack, rest = (
            struct.Struct(self._codes[: -len(last)]).pack,
            struct.pack(self._codes[-len(last) :], *last),
        )
        # It keeps the GIL, and converts no argument.
        run = ctypes.PYFUNCTYPE(None)(self._address)
        run.argtypes = None  # type: ignore[assignment]
        part, parts = ctypes.c_int64.from_param(0), ctypes.c_int64.from_param(1)
        return lambda *fields: run(pack(*fields) + rest, part, parts)

    def __call__(self, parts: int, *fields: float) -> None:
        block = self._pack(*fields)
        if parts == 1:
            self._run(block, 0, 1)
        else:
            _thread_pool().run(self._address, block, parts)


def kernel(builder: Callable[..., Definition]) -> Callable[..., Kernel]:
    """Turns a builder into a function from its arguments to a `Kernel`, compiled at first use."""
    return functools.wraps(builder)(functools.cache(lambda *choices: Kernel(builder, choices)))


def count_parts(work: int, grain: int) -> int:
    """How many of torch's threads to use, so that each has at least `grain` of `work`."""
    return 1 if work < 2 * grain else min(torch.get_num_threads(), work // grain)


@functools.cache
def has_avx512() -> bool:
    """Whether kernels are compiled for 32 registers of 64 bytes."""
    return cpu_has(cpu_target.target_context, "avx512f")


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether the CPU has instructions for that, without which torch is far faster in float32."""
    return cpu_has(cpu_target.target_context, "avx512bf16")


class _ThreadPool:
    def __init__(self) -> None:
        # Starting Numba's OpenMP layer resets the thread count, which it shares with torch.
        threads = torch.get_num_threads()
        compiled = _compile(_entry(_spread, ()), _spread, (types.int64,) * 3, parallel=True, nogil=True)
        numba.get_num_threads()
        torch.set_num_threads(threads)
        self._spread = compiled.entry_point
        self._compiled = compiled
        # The workqueue layer aborts the process when two threads enter it.
        self._lock = threading.Lock() if numba.threading_layer() == "workqueue" else contextlib.nullcontext()

    def run(self, function: int, block: bytes, parts: int) -> None:
        with self._lock:
            callers_count = numba.get_num_threads()
            numba.set_num_threads(min(parts, numba.config.NUMBA_NUM_THREADS))
            try:
                self._spread(function, ctypes.cast(ctypes.c_char_p(block), ctypes.c_void_p).value, parts)
            finally:
                numba.set_num_threads(callers_count)


_thread_pool = functools.cache(_ThreadPool)


def _spread(function: int, block: int, parts: int) -> None:
    for part in numba.prange(parts):
        _call_address(function, block, part, parts)


@intrinsic
def _call_address(_: Any, function: Any, block: Any, part: Any, parts: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), generate


def _entry(builder: Callable[..., object], choices: tuple[object, ...]) -> Entry:
    return Entry(builder, choices, cpu_target.target_context.codegen().magic_tuple())


def _compile(entry: Entry, function: Callable[..., None], signature: tuple[Any, ...], **options: bool) -> Any:
    if stored := entry.read():
        cpu_target.target_context.refresh()
        return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(stored))
    dispatcher = numba.njit(error_model="numpy", **options)(function)
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature]
    entry.write(serialize.dumps(compiled._reduce()))
    return compiled
