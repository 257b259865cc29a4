"""A small CUDA kernel, and a driver that launches whatever it has loaded in the emulator."""

import ctypes
import struct
from typing import NamedTuple

import pytest
import torch
from numba import cuda, float32

from ops.backend import cuda as backend
from ops.backend import cuda_compile, driver
from ops.backend.layout import Definition, Pointer, record
from runner.worker.devices.cpu import CpuDevice
from tests.support.emulator import CAPABILITY
from tests.support.emulator.machine import Machine, Memory, parse

THREADS = 32
memory = Memory()


class Task(NamedTuple):
    x: Pointer
    out: Pointer
    count: int


def scaling(factor, *unused):
    def body(task):
        shared = cuda.shared.array(THREADS, float32)
        i = cuda.threadIdx.x
        if i < task.count:
            shared[i] = task.x[i]
        cuda.syncthreads()
        if i < task.count:
            task.out[i] = shared[i] * factor

    return Definition(body, [record(Task, x=torch.float32, out=torch.float32)])


kernel = backend.kernel(THREADS)(scaling)


def run(launch, x):
    out = torch.empty_like(x)
    for tensor in (x, out):
        memory.allow(tensor, tensor.data_ptr())
    launch(x.data_ptr(), out.data_ptr(), len(x))
    return out


def scale(x, factor):
    return run(kernel(factor).on(0, 1), x)


def install(monkeypatch):
    ptx_of, programs, code = {}, {}, cuda_compile.Code

    def remembered(ptx, cubin, resources):
        ptx_of[cubin] = ptx
        return code(ptx, cubin, resources)

    def load(cubin, name, device, pool_bytes):
        programs[len(programs) + 1] = parse(ptx_of[cubin])
        return ctypes.c_void_p(len(programs))

    def launch(config, function, _, extra):
        blocks, _, _, threads = struct.unpack_from("4I", config._obj)
        arguments = ctypes.string_at(extra._obj[1], ctypes.c_size_t.from_address(extra._obj[3]).value)
        Machine(programs[function.value], memory, blocks, threads, arguments).run()
        return 0

    monkeypatch.setattr(cuda_compile, "Code", remembered)
    monkeypatch.setattr(backend, "on_load", None)
    monkeypatch.setattr(driver, "load", load)
    monkeypatch.setattr(driver, "launch", lambda: launch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: CAPABILITY)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)


class Device(CpuDevice):
    def __init__(self, name):
        super().__init__(name)
        install(pytest.MonkeyPatch())
