"""Runs a CUDA kernel's Python source on CPU tensors, with one Python thread for each CUDA thread.

It checks a kernel's logic, its barriers and the bounds of every access where there is no GPU. It says nothing
about the generated code, and knows float32 and float64 alone.
"""

import ctypes
import math
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import torch
from numba import types

from ops.backend import cuda as backend
from ops.backend import warp

WAIT_S = 60
_thread = threading.local()


class Pointer:
    def __init__(self, address, dtype, bounds):
        self.address, self.dtype, self.bounds = address, np.dtype(dtype), bounds

    def at(self, index):
        address = self.address + index * self.dtype.itemsize
        assert address in self.bounds, "out of bounds"
        assert address % self.dtype.itemsize == 0, "misaligned"
        return np.ctypeslib.as_ctypes_type(self.dtype).from_address(address)

    def __getitem__(self, index):
        return self.at(index).value

    def __setitem__(self, index, value):
        self.at(index).value = value


class _Cuda:
    """Stands in for `numba.cuda`."""

    def __getattr__(self, name):
        return getattr(_thread, name)


def _exchange(value):
    """What each lane of this warp has passed. A lane that does not come makes the others fail."""
    values, barrier = _thread.warp
    values[_thread.threadIdx.x % 32] = value
    barrier.wait(WAIT_S)
    seen = list(values)
    barrier.wait(WAIT_S)
    return seen


def _capped_scan(value, cap):
    assert 0 <= value <= cap < 2**31
    return min(sum(_exchange(value)[: _thread.threadIdx.x % 32 + 1]), cap)


def _fma(a, b, c):
    return float(Fraction(a) * Fraction(b) + Fraction(c)) if math.isfinite(a * b + c) else a * b + c


def _wrapping(integer):
    return lambda value: integer(int(value)).value


_STAND_INS = {
    "cuda": _Cuda(),
    "int32": _wrapping(ctypes.c_int32),
    "uint32": _wrapping(ctypes.c_uint32),
    "int64": _wrapping(ctypes.c_int64),
    "uint64": _wrapping(ctypes.c_uint64),
    "local_array": lambda element, length: [None] * length,
    "advance": lambda p, elements: Pointer(p.address + elements * p.dtype.itemsize, p.dtype, p.bounds),
    "prefetch": Pointer.at,
    "from_lane": lambda value, lane: _exchange(value)[lane],
    "capped_scan": _capped_scan,
    "widen": lambda stored: stored,
    "narrow": lambda value, like: like.dtype.type(value),
    "exp": lambda x: type(x)(np.exp(np.float64(x))),
    "fma": _fma,
    "ceil_within": lambda value, most: math.ceil(min(value, most)) if value > 1 else 1,
    "inverse_of_one_plus": lambda value: 1 / (1 + float(value)),
    "bits_of": lambda value: struct.pack("d", value),
}


def install(monkeypatch, modules, multiprocessors):
    """Makes every launch from `modules` an emulated one, and returns the list of the kernels launched."""
    allocations, launched, data_ptr = [], [], torch.Tensor.data_ptr

    def recorded_data_ptr(tensor):
        allocations.append(range(data_ptr(tensor), data_ptr(tensor) + tensor.nbytes))
        return data_ptr(tensor)

    def argument(kind, value):
        if not isinstance(kind, types.CPointer):
            return value
        bounds = next((one for one in reversed(allocations) if value in one), range(0))
        return Pointer(value, kind.dtype.name, bounds)

    def launch(kernel, blocks, *fields):
        (body, records), values = kernel._definition, iter(fields)
        args = [one.instance_class(*(argument(kind, next(values)) for kind in one)) for one in records]
        launched.append(kernel.name)
        for block in reversed(range(blocks)):
            _run_block(lambda: body(*args), block, blocks, kernel._threads)

    def on(kernel, device, blocks, *last_fields):
        return lambda *fields: launch(kernel, blocks, *fields, *last_fields)

    for module in (warp, *modules):
        for name in vars(module).keys() & _STAND_INS:
            monkeypatch.setattr(module, name, _STAND_INS[name])
    monkeypatch.setattr(torch.Tensor, "data_ptr", recorded_data_ptr)
    monkeypatch.setattr(backend.Kernel, "on", on)
    monkeypatch.setattr(backend, "multiprocessors", lambda device: multiprocessors)
    return launched


def _run_block(body, block, blocks, threads):
    barrier, shared = threading.Barrier(threads), {}
    warps = [([None] * 32, threading.Barrier(32)) for _ in range(threads // 32)]

    def array(shape, element):
        return shared.setdefault(shape, np.full(shape, None))

    def run(index):
        _thread.threadIdx, _thread.blockIdx, _thread.gridDim = (
            SimpleNamespace(x=x) for x in (index, block, blocks)
        )
        _thread.warp, _thread.shared = warps[index // 32], SimpleNamespace(array=array)
        _thread.syncthreads = lambda: barrier.wait(WAIT_S)
        try:
            with np.errstate(all="ignore"):
                body()
        except BaseException:
            for one in (barrier, *(its for _, its in warps)):
                one.abort()
            raise

    with ThreadPoolExecutor(threads) as pool:
        errors = [
            error for run in [pool.submit(run, i) for i in range(threads)] if (error := run.exception())
        ]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
